"""The requests that a model holds: its limits on them, their deadlines, and how they ended."""

import logging
import threading
import time

from triptych_backend.edge.reply import TritonReply
from triptych_contract.errors import Overloaded
from triptych_contract.settings import Settings

_log = logging.getLogger(__name__)
_TICK_S = 0.02
_OUTCOMES = ("ok", "invalid", "overloaded", "timeout", "cancelled", "internal")


class Ledger:
    """Triton's own queue limit and timeouts end where `execute` returns, so we keep ours."""

    def __init__(self, capacity: int, settings: Settings) -> None:
        self._capacity = capacity
        self._settings = settings
        self._lock = threading.Lock()
        self._sizes: dict[TritonReply, int] = {}
        self._num_bytes = 0
        self._deadlines: dict[TritonReply, float] = {}
        self._outcomes = dict.fromkeys(_OUTCOMES, 0)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="deadlines", daemon=True)
        self._thread.start()

    def enter(self, reply: TritonReply, timeout_us: int) -> None:
        limits = [one for one in (timeout_us / 1e6, self._settings.request_timeout_s) if one]
        with self._lock:
            self._sizes[reply] = 0
            if limits:
                self._deadlines[reply] = time.monotonic() + min(limits)

    def check_count(self) -> None:
        if len(self._sizes) > self._capacity + (most := self._settings.max_waiting_requests):
            raise Overloaded(f"the queue is full (max_waiting_requests is {most}); try again later")

    def hold(self, reply: TritonReply, size: int) -> None:
        """One request alone always fits: its limit is `max_request_bytes`."""
        most = self._settings.max_waiting_bytes
        with self._lock:
            if self._num_bytes and self._num_bytes + size > most:
                raise Overloaded(
                    f"the queue is full (max_waiting_bytes is {most}); try again later"
                )
            if reply in self._sizes:
                self._sizes[reply], self._num_bytes = size, self._num_bytes + size

    def leave(self, reply: TritonReply, outcome: str) -> None:
        with self._lock:
            if reply in self._sizes:
                self._num_bytes -= self._sizes.pop(reply)
                self._deadlines.pop(reply, None)
                self._outcomes[outcome] += 1

    def metrics(self) -> dict[str, int]:
        ended = {f"requests_total:{outcome}": count for outcome, count in self._outcomes.items()}
        return {"unfinished_requests": len(self._sizes), **ended}

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _loop(self) -> None:
        while not self._stop.wait(_TICK_S):
            with self._lock:
                now = time.monotonic()
                due = [reply for reply, deadline in self._deadlines.items() if deadline <= now]
                for reply in due:
                    del self._deadlines[reply]
            for reply in due:
                try:
                    reply.expire()
                except Exception:  # The other deadlines must still be kept.
                    _log.exception("a timeout could not be sent")
