"""Several streams of pieces as one response of server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from triptych.openai_api.errors import error_body, status_of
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

    Each stream has `num_samples` answers. `events` makes the events for a stream's number and a
    piece. `ending` makes those that follow, from the answers' last pieces.
    """

    def __init__(
        self,
        streams: Sequence[Stream],
        num_samples: int,
        events: Callable[[int, Generation], list[Any]],
        ending: Callable[[list[Generation]], list[Any]],
    ) -> None:
        super().__init__()
        self._streams, self._events, self._ending = streams, events, ending
        self._num_answers = num_samples * len(streams)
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
        heard_from: set[int] = set()
        last_pieces: list[Generation] = []
        due: list[Any] = []
        started = ended = False
        while not ended:
            index, piece = await self._arrived.get()
            if isinstance(piece, Generation):
                heard_from.add(index)
                due += self._events(index, piece)
                if piece.finish_reason:
                    last_pieces.append(piece)
                ended = len(last_pieces) == self._num_answers
                if ended:
                    due += self._ending(last_pieces)
            elif started and isinstance(piece, TriptychError):
                due.append(error_body(status_of(piece), str(piece)))
                ended = True
            else:
                raise piece
            if len(heard_from) < len(self._streams) or not (ended or self._arrived.empty()):
                continue
            if not started:
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                started = True
            lines = [orjson.dumps(one) for one in due]
            if ended:
                lines.append(b"[DONE]")
            due.clear()
            body = b"".join(b"data: %b\n\n" % line for line in lines)
            await send({"type": "http.response.body", "body": body, "more_body": not ended})
