"""The thread that talks to Triton, so that the engine's never waits for a send."""

import threading
from typing import Generic, Protocol, TypeVar

from triptych_backend.arrays import Tensors
from triptych_backend.stages.context import Reply
from triptych_backend.stages.workers import as_request_error
from triptych_contract.errors import RequestError

Result = TypeVar("Result")


class Flushable(Protocol):
    def flush(self) -> None: ...


class Sender:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Flushable, None] = {}
        self._closing = False
        self._thread = threading.Thread(target=self._loop, name="sender", daemon=True)
        self._thread.start()

    def schedule(self, outbox: Flushable) -> None:
        with self._changed:
            self._due[outbox] = None
            self._changed.notify()

    def close(self) -> None:
        """Send what is due, then stop."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due or self._closing)
                due, self._due = self._due, {}
            if not due:
                return
            for outbox in due:
                outbox.flush()


class Outbox(Generic[Result]):
    """One request's results on their way out. Those that pile up leave as one response."""

    def __init__(self, reply: Reply, sender: Sender) -> None:
        self._reply = reply
        self._sender = sender
        self._lock = threading.Lock()
        self._results: list[Result] = []
        self._error: RequestError | None = None

    def render(self, results: list[Result]) -> tuple[Tensors, bool] | None:
        """The response for these results and whether it is the last; None to send nothing yet."""
        raise NotImplementedError

    def put(self, result: Result) -> None:
        with self._lock:
            self._results.append(result)
            already_due = len(self._results) > 1
        if not already_due:
            self._sender.schedule(self)

    def fail(self, error: RequestError) -> None:
        with self._lock:
            self._error = self._error or error
        self._sender.schedule(self)

    def cancelled(self) -> bool:
        return self._error is not None or self._reply.cancelled()

    def flush(self) -> None:
        with self._lock:
            results, self._results, error = self._results, [], self._error
        try:
            if results and (response := self.render(results)):
                self._reply.send(*response)
        except Exception as failure:
            error = self._error = as_request_error(failure)
        if error:
            self._reply.fail(error)
