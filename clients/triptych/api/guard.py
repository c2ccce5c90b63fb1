"""What comes before every route: the key, the limit on a body, and noticing a hang-up."""

import asyncio
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.api.errors import refusal

MAX_BODY_BYTES = 128 * 2**20
# They hold nothing of the models', and a browser cannot put a key on them.
_OPEN = ("/", "/health", "/docs", "/openapi.json")
STATIC = "/static"


class Guard:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app = app
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if not self._allowed(scope["path"], headers):
            message = "the API key is missing or wrong; send Authorization: Bearer KEY"
            return await refusal(401, message, "invalid_api_key")(scope, receive, send)
        body, more, size = bytearray(), True, int(headers.get("content-length", 0))
        while more and max(size, len(body)) <= MAX_BODY_BYTES:
            if (received := await receive())["type"] == "http.disconnect":
                return None
            body += received.get("body", b"")
            more = received.get("more_body", False)
        if max(size, len(body)) > MAX_BODY_BYTES:
            return await refusal(413, f"a body may have {MAX_BODY_BYTES} bytes")(
                scope, receive, send
            )

        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": bytes(body)})
        del body
        work = asyncio.ensure_future(self._app(scope, inbox.get, send))
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            work.cancel()
        await asyncio.wait([work])
        return None if work.cancelled() else work.result()

    def _allowed(self, path: str, headers: Headers) -> bool:
        if self._key is None or path in _OPEN or path.startswith(f"{STATIC}/"):
            return True
        scheme, _, given = headers.get("authorization", "").partition(" ")
        same = secrets.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        return same and scheme.lower() == "bearer"
