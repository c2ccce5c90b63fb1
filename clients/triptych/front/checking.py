"""Checking bodies: small ones at once, and large ones in processes that no other caller needs."""

import asyncio
import multiprocessing
import os
import re
import signal
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

from triptych.front.bodies import decompress
from triptych.front.refusal import Refusal, invalid
from triptych.front.routes import Route
from triptych.launcher.children import end_with_parent
from triptych_contract.errors import quote

JSON_LENGTH = "inference-header-content-length"
# The slowest JSON of this size is checked in a few milliseconds.
_SMALL_BYTES = 128 * 2**10
_WORKERS = 2


@dataclass(frozen=True)
class CheckedBody:
    json: bytes
    binary: memoryview


class Checker:
    """A parser holds the interpreter's lock, so a thread would stall the event loop as well."""

    def __init__(self, max_bytes: int) -> None:
        """It forks, so it must come before any thread or connection."""
        self._max_bytes = max_bytes
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(_WORKERS, context, end_with_parent, (signal.SIGKILL,))
        self._pool.submit(os.getpid).result()

    async def check(
        self, route: Route, headers: Mapping[str, str], body: bytes, ticket: str
    ) -> CheckedBody:
        encoding = headers.get("content-encoding", "identity").lower()
        if encoding in ("gzip", "deflate"):
            # zlib lets go of the lock while it works.
            body = await asyncio.to_thread(decompress, body, self._max_bytes)
        elif encoding != "identity":
            raise Refusal(415, f"Content-Encoding may be gzip or deflate, not {quote(encoding)}")
        length = _json_length(headers, len(body)) if route.takes_binary_tensors else len(body)
        text, binary = memoryview(body)[:length], memoryview(body)[length:]
        if length <= _SMALL_BYTES:
            return CheckedBody(route.check(bytes(text), len(binary), ticket), binary)
        try:
            return CheckedBody(await self._check_apart(route, text, len(binary), ticket), binary)
        except BrokenProcessPool:
            signal.raise_signal(signal.SIGTERM)  # The supervisor starts a whole front again.
        except (MemoryError, OSError):
            pass
        raise Refusal(503, "overloaded: there is no memory to check so large a body")

    async def _check_apart(
        self, route: Route, text: memoryview, binary_bytes: int, ticket: str
    ) -> bytes:
        """It goes and comes back in a file in memory, since pickling would hold the lock too."""
        descriptor = os.memfd_create("body")
        file = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        try:
            await asyncio.to_thread(file.write_bytes, text)
            checking = self._pool.submit(_check_in_place, route, file, binary_bytes, ticket)
            await asyncio.wrap_future(checking)
            return await asyncio.to_thread(file.read_bytes)
        finally:
            os.close(descriptor)


def _check_in_place(route: Route, file: Path, binary_bytes: int, ticket: str) -> None:
    file.write_bytes(route.check(file.read_bytes(), binary_bytes, ticket))


def _json_length(headers: Mapping[str, str], body_bytes: int) -> int:
    given = headers.get(JSON_LENGTH, str(body_bytes))
    if not re.fullmatch("[0-9]{1,10}", given) or int(given) > body_bytes:
        raise invalid(
            f"Inference-Header-Content-Length is {quote(given)}, in a body of {body_bytes} bytes"
        )
    return int(given)
