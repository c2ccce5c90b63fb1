"""Asking Triton about cancellations from a thread of its own.

Each question is a round trip to Triton's process. A CPU step dwarfs that, but a GPU would spend
most of its time waiting for the answers.
"""

import threading

from triptych_backend.arrays import Tensors
from triptych_backend.context import Reply
from triptych_contract.errors import RequestError

_POLL_S = 0.05
_POLLS_PER_ROUND = 64


class WatchedReply:
    """`cancelled` gives the watcher's last answer, at no cost."""

    def __init__(self, reply: Reply, watched: dict["WatchedReply", None]) -> None:
        self._reply = reply
        self._watched = watched
        self._cancelled = False

    def send(self, outputs: Tensors, final: bool = True) -> None:
        self._reply.send(outputs, final)
        if final:
            self._watched.pop(self, None)

    def fail(self, error: RequestError) -> None:
        self._reply.fail(error)
        self._watched.pop(self, None)

    def cancelled(self) -> bool:
        return self._cancelled

    def poll(self) -> None:
        # A reply that has ended reads as cancelled too, so none stays watched for ever.
        self._cancelled = self._reply.cancelled()
        if self._cancelled:
            self._watched.pop(self, None)


class Watcher:
    def __init__(self, running: int) -> None:
        """The oldest running requests are asked about in every round, and the rest in turns."""
        self._running = min(running, _POLLS_PER_ROUND)
        self._watched: dict[WatchedReply, None] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="watcher", daemon=True)
        self._thread.start()

    def watch(self, reply: Reply) -> Reply:
        watched = WatchedReply(reply, self._watched)
        self._watched[watched] = None
        return watched

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _loop(self) -> None:
        turn = 0
        while not self._stop.wait(_POLL_S):
            replies, turn = list(self._watched.copy()), turn + 1
            waiting = replies[self._running :]
            rounds = 1 + len(waiting) // _POLLS_PER_ROUND
            for reply in replies[: self._running] + waiting[turn % rounds :: rounds]:
                reply.poll()
