"""One request's way through the front: its caller, its route, its body, and Triton's answer."""

import asyncio
import itertools
import json
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any, TypeAlias

from triptych.front import routes
from triptych.front.checking import JSON_LENGTH, CheckedBody, Checker
from triptych.front.config import FrontConfig
from triptych.front.refusal import Refusal, too_large
from triptych.front.upstream import Response, Upstream
from triptych.servers.access import WRONG_KEY

Message: TypeAlias = dict[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]

# A body this small is taken however much the others hold.
_SMALL_BYTES = 64 * 2**10
_REFUSAL_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


class Front:
    """An ASGI application for two ports: the models' and, at `metrics_port`, Prometheus's."""

    def __init__(self, config: FrontConfig, metrics_port: int) -> None:
        self._config = config
        self._metrics_port = metrics_port
        self._routes = routes.MODELS + (routes.SHARED_MEMORY if config.shared_memory else [])
        self._models = Upstream(config.triton.host, config.triton.http, config.secret)
        self._metrics = Upstream(config.triton.host, config.triton.metrics, config.secret)
        self._checker = Checker(config.max_body_bytes)
        self._tickets = (f"{os.getpid()}-{number}" for number in itertools.count())
        self._held_bytes: dict[str, int] = {}

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        ticket = next(self._tickets)
        try:
            await self._serve(scope, receive, send, ticket)
        except Refusal as refusal:
            await _refuse(refusal, send)
        finally:
            self._held_bytes.pop(ticket, None)

    async def _serve(self, scope: Message, receive: Receive, send: Send, ticket: str) -> None:
        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        for_metrics = scope["server"][1] == self._metrics_port
        if reason := self._config.access.foreign(headers):
            raise Refusal(403, reason)
        method, path = scope["method"], scope["path"]
        route = routes.find_route(routes.METRICS if for_metrics else self._routes, method, path)
        if route.needs_key and not self._config.access.has_key(headers):
            raise Refusal(401, WRONG_KEY)

        # A caller with no key is given no memory: what it sends with a GET is dropped.
        received = await self._read_body(headers, receive, ticket) if method == "POST" else b""
        if received is None:
            return
        body = await self._checker.check(route, headers if received else {}, received, ticket)
        del received
        self._hold(ticket, len(body.json) + len(body.binary))

        watching = asyncio.create_task(_report_hang_up(receive, self._config.hang_ups, ticket))
        upstream = self._metrics if for_metrics else self._models
        try:
            await _relay(upstream, method, path, _headers_for(headers, body), body, send)
        finally:
            if not watching.cancel():
                (self._config.hang_ups / ticket).unlink(missing_ok=True)

    async def _read_body(
        self, headers: Mapping[str, str], receive: Receive, ticket: str
    ) -> bytes | None:
        """None if the caller hangs up first."""
        most = self._config.max_body_bytes
        if int(headers.get("content-length", 0)) > most:
            raise too_large(most)
        pieces, size = [], 0
        while True:
            message = await receive()
            if message["type"] != "http.request":
                return None
            pieces.append(message["body"])
            size += len(message["body"])
            if size > most:
                raise too_large(most)
            self._hold(ticket, size)
            if not message["more_body"]:
                return b"".join(pieces)

    def _hold(self, ticket: str, size: int) -> None:
        """One body alone always fits."""
        if size <= _SMALL_BYTES:
            return
        self._held_bytes[ticket] = size
        most = self._config.max_held_bytes
        if len(self._held_bytes) > 1 and sum(self._held_bytes.values()) > most:
            raise Refusal(
                503, f"overloaded: the queue is full (max_waiting_bytes is {most}); try again later"
            )


async def _report_hang_up(receive: Receive, folder: Path, ticket: str) -> None:
    """The stage that has the request then ends it, and Triton answers as it does any other."""
    while (await receive())["type"] != "http.disconnect":
        pass
    (folder / ticket).touch()


def _headers_for(given: Mapping[str, str], body: CheckedBody) -> dict[str, str]:
    """Triton sees none of the caller's own."""
    headers = {JSON_LENGTH: str(len(body.json))} if body.binary else {}
    for choice in given.get("accept-encoding", "").lower().split(","):
        name, _, weight = choice.replace(" ", "").partition(";")
        if name in ("gzip", "deflate") and not re.fullmatch(r"q=0\.?0*", weight):
            return headers | {"accept-encoding": name}
    return headers


async def _relay(
    upstream: Upstream,
    method: str,
    path: str,
    headers: Mapping[str, str],
    body: CheckedBody,
    send: Send,
) -> None:
    """The answer is read to its end even when nobody waits for it, which `send` then drops."""
    started = False
    try:
        async with aclosing(
            upstream.request(method, path, headers, [body.json, body.binary])
        ) as updates:
            async for response in updates:
                piece = response.take_body()
                if not started:
                    await send(_start_of(response, len(piece)))
                    started = True
                more = not response.complete
                await send({"type": "http.response.body", "body": piece, "more_body": more})
    except OSError:
        if not started:
            raise Refusal(503, "Triton is not running") from None


def _start_of(response: Response, first_bytes: int) -> Message:
    if response.complete:
        response.headers[b"content-length"] = b"%d" % first_bytes
    headers = list(response.headers.items())
    return {"type": "http.response.start", "status": response.status, "headers": headers}


async def _refuse(refusal: Refusal, send: Send) -> None:
    """In the shape of Triton's own errors."""
    body = json.dumps({"error": refusal.message}).encode()
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(body)),
        *_REFUSAL_HEADERS.get(refusal.status, []),
    ]
    await send({"type": "http.response.start", "status": refusal.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
