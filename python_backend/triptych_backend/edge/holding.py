"""Making sure that Python is the last to let go of a decoupled call's responses.

Triton's stub receives them on a thread without the GIL, which keeps a reference for a moment after
it has woken the caller. If that is the last one, Triton 2.51 frees their NumPy arrays there, and
corrupts the interpreter's heap.
"""

import threading
import time
from collections import deque
from typing import NamedTuple


class _Held(NamedTuple):
    responses: object
    size: int
    since: float


class Holder:
    """Responses take shared memory, so what does not fit is held by waiting instead."""

    def __init__(self, capacity_bytes: int = 2 * 2**20, least_s: float = 0.05) -> None:
        self._least_s = least_s
        self._lock = threading.Lock()
        self._held: deque[_Held] = deque()
        self._free = capacity_bytes

    def hold(self, responses: object, size: int) -> None:
        size += 2048  # Triton's own records of a response.
        with self._lock:
            now, held = time.monotonic(), self._held
            while self._free < size and held and now - held[0].since >= self._least_s:
                self._free += held.popleft().size
            if size <= self._free:
                self._free -= size
                held.append(_Held(responses, size, now))
                return
        time.sleep(self._least_s)

    def close(self) -> None:
        """Must come before Triton unmaps the stage's shared memory."""
        with self._lock:
            self._held.clear()
            self._free = 0
