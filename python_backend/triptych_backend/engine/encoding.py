"""Running an encoder on the items of all requests."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from triptych_backend.arrays import Floats
from triptych_backend.engine.batching import Rounds, Work, into_batches
from triptych_backend.engine.job import Listener
from triptych_backend.runtime.protocol import EncoderRunner, TokenBatch
from triptych_contract.errors import Cancelled, InternalError, Overloaded, RequestError
from triptych_contract.manifest import (
    EncoderManifest,
    EncoderSpec,
    Manifest,
)
from triptych_contract.settings import Settings

_log = logging.getLogger(__name__)
_POLL_S = 0.2


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    segments: list[int] | None = None


@dataclass(eq=False)
class EncoderTask:
    """`pool(index, rows)` reduces an item's `output`. The listener gets all items' rows at once."""

    items: Sequence[Tokens]
    output: str
    pool: Callable[[int, Floats], Floats]
    listener: Listener[list[Floats]]


@dataclass
class _Progress:
    rows: dict[int, Floats]
    next_poll: float


def batch_kind(ids: list[int], spec: EncoderSpec) -> int:
    """Items may share a batch only if this is the same for them."""
    ends = 0 if spec.counted_id is None else ids.count(spec.counted_id)
    return ends << 32 | (0 if spec.pads else len(ids))


def padded(items: Sequence[Tokens], spec: EncoderSpec) -> TokenBatch:
    shape = len(items), max(len(item.ids) for item in items)
    ids, mask, segments = np.zeros((3, *shape), np.int64)
    ids[:] = spec.pad_id
    for place, item in enumerate(items):
        count = len(item.ids)
        ids[place, :count] = item.ids
        mask[place, :count] = 1
        segments[place, :count] = item.segments or 0
    arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
    return {name: arrays[name] for name in spec.inputs}


class EncoderEngine:
    """Each of the encoder's lanes is a thread that takes a round of items and runs it.

    One lock guards the queue and the tasks, and is not held while the encoder runs.
    """

    def __init__(self, encoder: EncoderRunner, manifest: Manifest, settings: Settings) -> None:
        assert isinstance(manifest, EncoderManifest)
        self._encoder = encoder
        self._spec = manifest.encoder
        self._max_batch_size = settings.batching.max_batch_sequences if self._spec.batches else 1
        self._max_padded_tokens = settings.batching.max_batch_tokens
        self._changed = threading.Condition()
        self._rounds: Rounds[EncoderTask] = Rounds(settings.batching.max_batch_tokens)
        self._unfinished: dict[EncoderTask, _Progress] = {}
        self._closing = False
        self._num_idle = 0
        self.num_steps = self.num_tokens = self.num_padding = 0
        self._lanes = [
            threading.Thread(target=self._loop, name="encoder", daemon=True)
            for _ in range(encoder.lanes)
        ]
        for lane in self._lanes:
            lane.start()

    def submit(self, task: EncoderTask) -> None:
        work = [
            Work(task, index, length=len(item.ids), kind=batch_kind(item.ids, self._spec))
            for index, item in enumerate(task.items)
        ]
        with self._changed:
            self._unfinished[task] = _Progress(rows={}, next_poll=time.monotonic() + _POLL_S)
            self._rounds.add(work)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for lane in self._lanes:
            lane.join()
        for task in list(self._unfinished):
            self._fail(task, Overloaded("the server is stopping"))

    def _loop(self) -> None:
        while True:
            with self._changed:
                self._num_idle += 1
                self._changed.wait_for(lambda: self._rounds or self._closing)
                if self._closing:
                    return
                taken = self._rounds.take(self._num_idle)
                alone = self._num_idle == self._encoder.lanes and not self._rounds
                self._num_idle -= 1
                if self._rounds:
                    self._changed.notify()
            try:
                self._drop_cancelled(taken)
                cost = self._encoder.run_cost_tokens
                for batch in into_batches(
                    taken, self._max_batch_size, self._max_padded_tokens, cost
                ):
                    self._run(batch, alone)
            except Exception as error:  # If this thread died, later requests would hang.
                _log.exception("a round failed")
                for one in taken:
                    self._fail(one.owner, InternalError(repr(error)))

    def _drop_cancelled(self, taken: list[Work[EncoderTask]]) -> None:
        """Asking Triton is a round trip, which only a request that has waited a while is worth."""
        now = time.monotonic()
        for task in dict.fromkeys(one.owner for one in taken):
            progress = self._unfinished.get(task)
            if progress and now >= progress.next_poll:
                progress.next_poll = now + _POLL_S
                if task.listener.cancelled():
                    self._fail(task, Cancelled("the request was cancelled"))

    def _run(self, batch: list[Work[EncoderTask]], alone: bool) -> None:
        batch = [one for one in batch if one.owner in self._unfinished]
        if not batch:
            return
        inputs = padded([one.owner.items[one.index] for one in batch], self._spec)
        try:
            outputs = self._encoder(inputs, {one.owner.output for one in batch}, alone)
        except Exception as error:
            if len(batch) > 1:  # Find out whose fault it was, and answer the others.
                for one in batch:
                    self._run([one], alone)
                return
            _log.exception("the encoder failed")
            failure = InternalError(f"the encoder failed: {error}")
            self._fail(batch[0].owner, error if isinstance(error, RequestError) else failure)
            return
        pooled = []
        for place, one in enumerate(batch):
            rows = outputs[one.owner.output][place]
            pooled.append(one.owner.pool(one.index, rows[: one.length] if rows.ndim == 2 else rows))
        with self._changed:
            self.num_steps += 1
            num_real = sum(one.length for one in batch)
            self.num_tokens += num_real
            self.num_padding += inputs["input_ids"].size - num_real
            for one, rows in zip(batch, pooled, strict=True):
                task = one.owner
                if progress := self._unfinished.get(task):
                    progress.rows[one.index] = rows
                    if len(progress.rows) == len(task.items):
                        del self._unfinished[task]
                        task.listener.put([progress.rows[n] for n in range(len(task.items))])

    def _fail(self, task: EncoderTask, error: RequestError) -> None:
        with self._changed:
            if self._unfinished.pop(task, None):
                self._rounds.drop(task)
                task.listener.fail(error)
