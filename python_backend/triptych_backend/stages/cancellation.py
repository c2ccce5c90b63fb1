"""Learning of cancellations where the engine cannot simply ask Triton.

Triton does not carry one into an ensemble step that is running. So the door gives each request a
random ticket, which travels with its pieces. When the request is cancelled, the door names that
ticket to the language model in a request of its own.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from triptych_backend.arrays import Tensors
from triptych_backend.context import Context, Reply
from triptych_contract import layout
from triptych_contract.errors import RequestError
from triptych_contract.tensors import CANCEL_TICKET, TICKET

_POLL_S = 0.05
# A ticket can be cancelled before its piece arrives, so the latest ones are remembered.
_REMEMBERED = 4096


class CancellationRelay:
    """The door's side. Its workers are blocked in their calls, so another thread keeps watch."""

    def __init__(self, context: Context) -> None:
        self._call = context.call
        self._watched: dict[int, Reply] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="cancellations", daemon=True)
        self._thread.start()

    @contextmanager
    def watching(self, reply: Reply) -> Iterator[Tensors]:
        """Yields the input to send with each of this request's pieces."""
        ticket = secrets.randbits(64)
        self._watched[ticket] = reply
        try:
            yield {TICKET: np.array([ticket], np.uint64)}
        finally:
            self._watched.pop(ticket, None)

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _loop(self) -> None:
        while not self._stop.wait(_POLL_S):
            for ticket, reply in self._watched.copy().items():
                if reply.cancelled():
                    with suppress(RequestError):  # It is tried again in the next round.
                        request = {CANCEL_TICKET.name: np.array([ticket], np.uint64)}
                        self._call(layout.LANGUAGE_MODEL, request)
                        self._watched.pop(ticket, None)


class CancelledTickets:
    """The language model's side."""

    def __init__(self) -> None:
        self._tickets: dict[int, None] = {}

    def add(self, ticket: int) -> None:
        self._tickets[ticket] = None
        if len(self._tickets) > _REMEMBERED:
            del self._tickets[next(iter(self._tickets))]

    def __contains__(self, ticket: int) -> bool:
        return ticket in self._tickets
