"""The engine's step: plan, run, record."""

import logging
from collections.abc import Iterable
from itertools import islice
from typing import Any

from triptych_backend.engine.job import Job
from triptych_backend.engine.scheduler import Entry, Scheduler
from triptych_backend.runtime.protocol import Decoder, DeviceLost, Segment, SegmentOutput
from triptych_contract.errors import Cancelled, InternalError, RequestError
from triptych_contract.settings import Settings

_log = logging.getLogger(__name__)
_WAITING_POLLS_PER_STEP = 4

JobEntry = Entry[Job[Any]]


class Engine:
    """Not thread-safe: `EngineThread` owns it."""

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        self.decoder = decoder
        self.scheduler: Scheduler[Job[Any]] = Scheduler(settings)
        self.num_steps = 0
        self.num_rows = 0

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, job: Job[Any]) -> None:
        self.scheduler.add(Entry(job, len(job.prompt), len(job.prompt) + job.max_new_tokens))

    def step(self) -> None:
        self._drop_cancelled(self._due_for_a_poll())
        while admitted := self.scheduler.admit():
            self._drop_cancelled([admitted])
        if not (plan := self.scheduler.plan()):
            return
        self.num_steps += 1
        self.num_rows += sum(plan.values())
        try:
            outputs = self.decoder.run([self._segment(*item) for item in plan.items()])
        except Exception as error:
            _log.exception("a step failed")
            failure = InternalError(f"the language model failed: {error}")
            for entry in plan:
                self._end(entry, error if isinstance(error, DeviceLost) else failure)
            return
        for (entry, count), output in zip(plan.items(), outputs, strict=True):
            self._record(entry, count, output)

    def fail_all(self, error: RequestError) -> None:
        for entry in [*self.scheduler.running, *self.scheduler.waiting]:
            self._end(entry, error)

    def _segment(self, entry: JobEntry, count: int) -> Segment:
        assert entry.slot is not None
        return entry.owner.segment(entry.slot, entry.num_cached, entry.num_cached + count)

    def _record(self, entry: JobEntry, count: int, output: SegmentOutput) -> None:
        entry.num_cached += count
        if not output.finite:
            self._end(entry, InternalError("the language model gave NaN or infinity"))
            return
        try:
            done = entry.owner.advance(entry.num_cached, output)
        except Exception as error:
            _log.exception("a request failed")
            self._end(entry, InternalError(repr(error)))
            return
        if done:
            self._end(entry)

    def _due_for_a_poll(self) -> list[JobEntry]:
        """Asking Triton is a round trip to its process, so running sequences take turns by halves.

        Waiting ones hold no cache room. They are asked a few at a time, and again on admission.
        """
        turn = self.num_steps % 2
        due = [e for e in self.scheduler.running if e.slot is not None and e.slot % 2 == turn]
        if waiting := self.scheduler.waiting:
            rounds = -(-len(waiting) // _WAITING_POLLS_PER_STEP)
            due += islice(waiting, self.num_steps % rounds, None, rounds)
        return due

    def _drop_cancelled(self, entries: Iterable[JobEntry]) -> None:
        for entry in entries:
            if entry.owner.listener.cancelled():
                self._end(entry, Cancelled("the request was cancelled"))

    def _end(self, entry: JobEntry, error: RequestError | None = None) -> None:
        self.scheduler.remove(entry)
        if error:
            entry.owner.listener.fail(error)
        if entry.slot is not None:
            try:
                self.decoder.release(entry.slot)
            except Exception:  # The other requests must still be ended; the next step reports it.
                _log.exception("a cache slot could not be released")
