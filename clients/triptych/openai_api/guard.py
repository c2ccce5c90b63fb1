"""What comes before every route: who calls, the limit on a body, and noticing a hang-up."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.front.access import WRONG_KEY, Access
from triptych.openai_api.errors import refusal

MAX_BODY_BYTES = 128 * 2**20
# They hold nothing of the models', and a browser cannot put a key on them.
_OPEN = ("/", "/health", "/docs", "/openapi.json")
STATIC = "/static"


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if reason := self._access.foreign(headers):
            return await refusal(403, reason)(scope, receive, send)
        if not (_is_open(scope["method"], scope["path"]) or self._access.has_key(headers)):
            return await refusal(401, WRONG_KEY, "invalid_api_key")(scope, receive, send)
        if scope["method"] != "POST":  # No other route reads a body, and some need no key.
            return await self._app(scope, receive, send)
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


def _is_open(method: str, path: str) -> bool:
    return method != "POST" and (path in _OPEN or path.startswith(f"{STATIC}/"))
