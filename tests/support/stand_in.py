"""A model whose every output is a checksum of all that it finds in the cache.

So a block that was lost, shared wrongly or written while shared changes the text. It has a paged
cache or one of slots, and can run ahead as a GPU does.
"""

import zlib

import numpy as np

from support.stepping import Stepper
from triptych_backend.runtime.batch import IMAGE, PENDING
from triptych_backend.runtime.cache_ops import BLOCK_SIZE
from triptych_backend.runtime.protocol import RunnerInfo
from triptych_backend.runtime.sampling import StepOutput, draw_tokens
from triptych_backend.runtime.slots import SlotRunner
from triptych_contract.settings import Settings

VOCAB = 12
_LOGITS = np.random.default_rng(0).normal(0, 2, (4099, VOCAB)).astype(np.float32)
_NEVER_WRITTEN = -99


class _Model:
    def __init__(self, info):
        self.info = info
        self._last_tokens = {}

    def _values(self, seq_index, ids, image_embeds):
        values = ids.copy()
        if PENDING in ids:
            values[ids == PENDING] = self._last_tokens.pop(seq_index)
        if image_embeds is not None:
            values[ids == IMAGE] = image_embeds[:, 0]
        return values

    def _start(self):
        self._logits, self._hidden, self._finite = [], [], []

    def _finish(self, cached, num_logits, num_hidden):
        assert _NEVER_WRITTEN not in cached
        ends = range(len(cached) - max(num_logits, num_hidden) + 1, len(cached) + 1)
        sums = [zlib.crc32(cached[:end].tobytes()) % len(_LOGITS) for end in ends]
        self._logits += [_LOGITS[one] for one in sums[len(sums) - num_logits :]]
        self._hidden += sums[len(sums) - num_hidden :]
        self._finite.append(True)

    def sample(self, batch):
        tokens = draw_tokens(self._logits, batch)
        self._last_tokens |= {index: tokens[draw] for draw, index in batch.carried.items()}
        logits = [self._logits[row] for row in batch.kept_rows]
        hidden = np.array(self._hidden, np.float32)[:, None]
        output = StepOutput(tokens, self._finite, logits, hidden)
        return lambda: output


class Paged(_Model):
    def __init__(self, info):
        super().__init__(info)
        self._blocks = np.full((info.num_blocks, BLOCK_SIZE), _NEVER_WRITTEN, np.int32)
        self.written = set()

    def update_cache(self, ops):
        for op in ops:
            self._blocks[op.target] = self._blocks[op.source]

    def forward(self, batch):
        self._start()
        slots = batch.cache_slots()
        self.written = set((slots // BLOCK_SIZE).tolist())
        for place, index in enumerate(batch.seq_indices.tolist()):
            own = slice(*batch.query_starts[place : place + 2])
            values = self._values(index, batch.token_ids[own], batch.image_embeds_of(own))
            self._blocks.flat[slots[own]] = values
        for place, table in enumerate(batch.block_tables):
            length = batch.positions[batch.query_starts[place + 1] - 1] + 1
            cached = self._blocks[table[: -(-length // BLOCK_SIZE)]].ravel()[:length]
            self._finish(cached, batch.num_logits[place], batch.num_hidden[place])


class Slots(_Model):
    def __init__(self, info, num_slots):
        super().__init__(info)
        self.slots = np.full((num_slots, info.num_blocks * BLOCK_SIZE), _NEVER_WRITTEN, np.int32)
        self._store = np.full((info.max_cached_blocks, BLOCK_SIZE), _NEVER_WRITTEN, np.int32)

    def copy(self, op):
        self.slots[op.target, op.start : op.end] = self.slots[op.source, op.start : op.end]

    def save(self, op):
        self._store[op.places] = self._in_blocks(op)

    def restore(self, op):
        self._in_blocks(op)[:] = self._store[op.places]

    def _in_blocks(self, op):
        return self.slots[op.slot, op.start :].reshape(-1, BLOCK_SIZE)[: len(op.places)]

    def release(self, slot):
        self.slots[slot] = _NEVER_WRITTEN

    def forward(self, segments):
        self._start()
        for one in segments:
            cached = self.slots[one.slot, : one.start + len(one)]
            cached[one.start :] = self._values(one.slot, one.token_ids, one.image_embeds)
            self._finish(cached, one.num_logits, one.num_hidden)


def stand_in(num_blocks=64, paged=True, cached=None, runs_ahead=False, least=0, **changes):
    settings = Settings.of(**changes)
    info = RunnerInfo(
        device="nothing",
        num_blocks=num_blocks,
        paged=paged,
        max_cached_blocks=num_blocks if cached is None else cached,
        min_prefix_tokens=least,
        runs_ahead=runs_ahead,
    )
    runner = (
        Paged(info) if paged else SlotRunner(Slots(info, settings.batching.max_batch_sequences))
    )
    return Stepper(runner, settings, VOCAB)
