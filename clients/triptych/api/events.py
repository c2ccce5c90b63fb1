"""Several streams of pieces as one response of server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from triptych.api.errors import error_body, status_of
from triptych.results import Generation
from triptych_contract.errors import TriptychError

Stream = AsyncGenerator[Generation, None]
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # For nginx.
]


class EventStream(Response):
    """The status waits for a piece of every stream, so that a bad request is never a 200.

    `event` makes the event for a stream's number and a piece; `ending`, those after the last.
    """

    def __init__(
        self,
        streams: Sequence[Stream],
        event: Callable[[int, Generation], Any],
        ending: Callable[[list[Generation]], list[Any]],
    ) -> None:
        super().__init__()
        self._streams, self._event, self._ending = streams, event, ending
        self._arrived: asyncio.Queue[tuple[int, Generation | Exception]] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        readers = [asyncio.create_task(self._read(*one)) for one in enumerate(self._streams)]
        try:
            await self._write(send)
        finally:
            for reader in readers:
                reader.cancel()

    async def _read(self, index: int, stream: Stream) -> None:
        try:
            async with aclosing(stream):
                async for piece in stream:
                    self._arrived.put_nowait((index, piece))
        except Exception as error:
            self._arrived.put_nowait((index, error))

    async def _write(self, send: Send) -> None:
        latest: dict[int, Generation] = {}
        due, count, unfinished, started = [], len(self._streams), len(self._streams), False
        while unfinished:
            index, piece = await self._arrived.get()
            if isinstance(piece, Generation):
                latest[index], unfinished = piece, unfinished - bool(piece.finish_reason)
                due.append(self._event(index, piece))
                due += [] if unfinished else self._ending([latest[n] for n in range(count)])
            elif started and isinstance(piece, TriptychError):
                due, unfinished = [*due, error_body(status_of(piece), str(piece))], 0
            else:
                raise piece
            if len(latest) < count or (unfinished and not self._arrived.empty()):
                continue
            if not started:
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            lines = [json.dumps(one, separators=(",", ":")) for one in due] + ["[DONE]"] * (
                not unfinished
            )
            body, due, started = "".join(f"data: {line}\n\n" for line in lines).encode(), [], True
            await send({"type": "http.response.body", "body": body, "more_body": bool(unfinished)})
