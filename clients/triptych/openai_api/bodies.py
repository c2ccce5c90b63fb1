"""Reading a request's JSON without holding up other requests.

A parser keeps the interpreter's lock, and a few megabytes of `[],` are seconds of work and
gigabytes of memory. So a large body's values are counted first, which needs neither.
"""

import json
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool

MAX_VALUES = 2**22
# Strings, lists and objects, which cost far more than token ids do.
MAX_STRUCTURES = 2**18
_SMALL_BYTES = 2**16
_CHUNK_BYTES = 2**20


class BoundedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return bounded


class _BoundedRequest(Request):
    async def json(self) -> Any:
        body = await self.body()
        if len(body) <= _SMALL_BYTES:
            return json.loads(body)
        return await run_in_threadpool(_parse_large, body)


def _parse_large(body: bytes) -> Any:
    num_values, num_structures = count_json(body)
    if num_values > MAX_VALUES or num_structures > MAX_STRUCTURES:
        raise HTTPException(
            413,
            f"a body may have {MAX_VALUES} values, and {MAX_STRUCTURES} strings, lists and objects",
        )
    return json.loads(body.decode("utf-8-sig"))


def count_json(text: bytes) -> tuple[int, int]:
    """Its commas, and its strings, lists and objects. What a string holds does not count."""
    num_commas = num_brackets = num_quotes = 0
    backslash = b""
    for start in range(0, len(text), _CHUNK_BYTES):
        chunk = (backslash + text[start : start + _CHUNK_BYTES]).replace(b"\\\\", b"")
        backslash = b"\\" if chunk.endswith(b"\\") else b""
        codes = np.frombuffer(chunk.replace(b'\\"', b""), np.uint8)
        is_quote = codes == ord('"')
        outside = codes[np.logical_xor.accumulate(is_quote) == bool(num_quotes % 2)]
        num_quotes += np.count_nonzero(is_quote)
        num_commas += np.count_nonzero(outside == ord(","))
        num_brackets += np.count_nonzero((outside == ord("[")) | (outside == ord("{")))
    return num_commas, num_brackets + num_quotes // 2
