"""The engine's step: plan, run, record."""

import logging
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from triptych_backend.engine.drafts import least_chance
from triptych_backend.engine.job import Job
from triptych_backend.engine.prefixes import PrefixCache
from triptych_backend.engine.scheduler import Entry, Scheduler
from triptych_backend.runtime.protocol import BLOCK_ROWS, Decoder, DeviceLost, SegmentOutput
from triptych_contract.errors import Cancelled, InternalError, RequestError
from triptych_contract.settings import Settings

_log = logging.getLogger(__name__)
_WAITING_POLLS_PER_STEP = 4

JobEntry = Entry[Job[Any]]


class Engine:
    """Not thread-safe: `EngineThread` owns it."""

    def __init__(self, decoder: Decoder, settings: Settings, whole_prompts: bool = False) -> None:
        self.decoder = decoder
        self.scheduler: Scheduler[Job[Any]] = Scheduler(settings, whole_prompts)
        self.num_steps = 0
        self.num_rows = 0
        self.num_sequences = 0
        self.num_reused = self.num_drafted = self.num_accepted = 0
        self._prefixes = PrefixCache(decoder)
        wanted = decoder.traits.draft_tokens if settings.draft_tokens < 0 else settings.draft_tokens
        self._most_guesses = min(wanted, settings.max_batch_tokens - 1)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, job: Job[Any]) -> None:
        longest = len(job.prompt) + job.max_new_tokens
        job.prefix_keys = self._prefixes.worth_keeping(job.prefix_keys)
        self.scheduler.add(Entry(job, len(job.prompt), job.num_slots * longest, job.num_slots))

    def step(self) -> None:
        self._drop_cancelled(self._due_for_a_poll())
        while admitted := self.scheduler.admit():
            self._drop_cancelled([admitted])
        if not (plan := self.scheduler.plan(self._reuse_prefixes())):
            return
        self.num_steps += 1
        try:
            if self._most_guesses:
                least = least_chance(sum(plan.values()))
                for entry in plan:
                    entry.owner.guess(least, self._most_guesses)
            shares = [
                entry.owner.segments(entry.slots, entry.num_cached, entry.num_cached + count)
                for entry, count in plan.items()
            ]
            outputs = self.decoder.run(list(chain.from_iterable(shares)))
        except Exception as error:
            _log.exception("a step failed")
            failure = InternalError(f"the language model failed: {error}")
            for entry in plan:
                self._end(entry, error if isinstance(error, DeviceLost) else failure)
            return
        first = 0
        for (entry, count), share in zip(plan.items(), shares, strict=True):
            self._record(entry, count, outputs[first : (first := first + len(share))])

    def fail_all(self, error: RequestError) -> None:
        for entry in [*self.scheduler.running, *self.scheduler.waiting]:
            self._end(entry, error)

    def _reuse_prefixes(self) -> set[JobEntry]:
        """Gives those that should wait, because an older one is about to read their next block."""
        held_back, being_read = set(), set()
        for entry in [one for one in self.scheduler.running if one.num_prompt_left]:
            keys, before = entry.owner.prefix_keys, entry.num_cached
            try:
                entry.num_cached = self._prefixes.restore(keys, entry.slots[0], before)
            except Exception as error:
                self._failed(entry, error)
                continue
            self.num_reused += entry.num_cached - before
            for key in keys[entry.num_cached // BLOCK_ROWS :][:1]:
                if key in being_read:
                    held_back.add(entry)
                being_read.add(key)
        return held_back

    def _record(self, entry: JobEntry, count: int, outputs: list[SegmentOutput]) -> None:
        job, in_prompt = entry.owner, entry.num_prompt_left
        entry.num_cached += count
        self.num_sequences += len(outputs)
        self.num_rows += count * len(outputs)
        for output in outputs:
            if not output.finite:
                self._end(entry, InternalError("the language model gave NaN or infinity"))
                return
        try:
            if in_prompt:
                self._prefixes.keep(job.prefix_keys, entry.slots[0], entry.num_cached)
            done = job.advance(entry.num_cached, outputs)
        except Exception as error:
            self._failed(entry, error)
            return
        if job.guesses:
            entry.num_cached += job.num_accepted
            self.num_rows += job.num_accepted
            self.num_drafted += len(job.guesses)
            self.num_accepted += job.num_accepted
        if done:
            self._end(entry)

    def _failed(self, entry: JobEntry, error: Exception) -> None:
        _log.exception("a request failed")
        self._end(entry, error if isinstance(error, DeviceLost) else InternalError(repr(error)))

    def _due_for_a_poll(self) -> list[JobEntry]:
        """Asking Triton is a round trip to its process, so running sequences take turns by halves.

        Waiting ones hold no cache room. They are asked a few at a time, and again on admission.
        """
        turn = self.num_steps % 2
        due = [e for e in self.scheduler.running if e.slots[0] % 2 == turn]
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
        for slot in entry.slots:
            try:
                self.decoder.release(slot)
            except Exception:  # The other requests must still be ended; the next step reports it.
                _log.exception("a cache slot could not be released")
