"""The thread that steps the engine for as long as it has work."""

import logging
import threading
from queue import SimpleQueue

from triptych_backend.engine.core import Engine
from triptych_backend.engine.job import Job
from triptych_contract.errors import InternalError, Overloaded

_log = logging.getLogger(__name__)


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _loop(self) -> None:
        engine = self._engine
        while True:
            while not (engine.busy and self._inbox.empty()):
                job = self._inbox.get()
                if job is None:
                    engine.fail_all(Overloaded("the server is stopping"))
                    return
                try:
                    engine.add(job)
                except ValueError as error:
                    job.caller.fail(InternalError(str(error)))
            try:
                engine.step()
            except Exception as error:  # If this thread died, every later request would hang.
                _log.exception("the engine failed")
                engine.fail_all(InternalError(repr(error)))
