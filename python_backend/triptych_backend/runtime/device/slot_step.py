"""One shape of a step on a cache of slots, on fixed buffers, so that it can be captured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from triptych_backend.runtime.batch import IMAGE
from triptych_backend.runtime.device.embedding import Table, embed
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.sampling import likeliest_tokens
from triptych_backend.runtime.device.slot_cache import SlotCache
from triptych_backend.runtime.slots import SequenceSlice
from triptych_contract.step_shapes import StepKind, StepShape

# The planes of a step's buffer: ids, positions, the cache's two indices and sequence indices.
_PLANES = 5


@dataclass(frozen=True)
class Grid:
    """A step's inputs. `embeds` is [batch, length, width], and the next three [batch, length].

    A token's keys and values go to `cache_positions` of the cache's sequence `cache_indices`.
    `logit_rows` are places among all the tokens, padding included.
    """

    embeds: Tensor
    positions: Tensor
    cache_indices: Tensor
    cache_positions: Tensor
    logit_rows: Tensor


# Gives hidden [batch, length, width] and fp32 logits [logit rows, vocab], and fills the cache.
Forward = Callable[[Grid], tuple[Tensor, Tensor]]

# Those two, and each logit row's best token or NOT_FINITE. They last until any other step runs.
PaddedOutputs = tuple[Tensor, Tensor, Tensor]


class LanguageNetwork(Protocol):
    weight_bytes: int  # 0 where it is not known.
    embeds_dtype: torch.dtype
    cache_dtype: torch.dtype

    def prepare(self, shape: StepShape, cache: SlotCache, first_index: int) -> Forward:
        """Unless it is of fresh prompts, the grid's batch is the cache's from `first_index` on."""


class PaddedStep:
    def __init__(
        self,
        shape: StepShape,
        forward: Forward,
        table: Table,
        last_tokens: Tensor,
        spare_position: int,
        device: Device,
    ) -> None:
        self.shape = shape
        self._forward = forward
        self._table = table
        self._last_tokens = last_tokens
        self._device = device
        # One buffer, so that one copy fills it: the planes, and then the logit rows.
        grid = shape.batch_size, shape.seq_len
        num_padded = shape.batch_size * shape.seq_len
        self._blank = np.zeros(_PLANES * num_padded + shape.logits, np.int64)
        self._blank[3 * num_padded : 4 * num_padded] = spare_position
        self._buffer = device.upload(self._blank)
        self._planes = self._buffer[: _PLANES * num_padded].view(_PLANES, *grid).unbind()
        self._logit_rows = self._buffer[_PLANES * num_padded :]
        self._image_rows = None
        if shape.kind is not StepKind.DECODE:
            self._image_rows = self._buffer.new_zeros(*grid, table.shape[1], dtype=table.dtype)
        self.run: Callable[[], PaddedOutputs] = self._work
        if shape.kind is not StepKind.CHUNK:
            self.run = device.capture_if_possible(self._work, "The language model")

    def fill_decode(self, sequences: Sequence[SequenceSlice], batch_indices: list[int]) -> None:
        values = self._blank.copy()
        ids, positions, cache_indices, cache_positions, seq_indices, logit_rows = values.reshape(
            _PLANES + 1, -1
        )
        at = np.array(batch_indices)
        ids[at] = [one.token_ids[0] for one in sequences]
        positions[at] = cache_positions[at] = [one.start for one in sequences]
        seq_indices[at] = [one.slot for one in sequences]
        cache_indices[at] = logit_rows[at] = at
        self._device.upload(values, self._buffer)

    def fill_prefill(self, sequences: Sequence[SequenceSlice], batch_indices: list[int]) -> None:
        assert self._image_rows is not None
        shape, device = self.shape, self._device
        values = self._blank.copy()
        planes = values[: -shape.logits].reshape(_PLANES, shape.batch_size, shape.seq_len)
        ids, positions, cache_indices, cache_positions, _ = planes
        logit_rows = values[-shape.logits :].reshape(shape.batch_size, -1)
        for index, (sequence, batch_index) in enumerate(zip(sequences, batch_indices, strict=True)):
            count = len(sequence)
            ids[index, :count] = sequence.token_ids
            own_positions = np.arange(sequence.start, sequence.start + count)
            positions[index, :count] = cache_positions[index, :count] = own_positions
            cache_indices[index] = batch_index
            end = index * shape.seq_len + count
            logit_rows[index] = np.arange(end - logit_rows.shape[1], end)
            if sequence.image_embeds is not None:
                offsets = device.upload(np.flatnonzero(sequence.token_ids == IMAGE))
                embeds = device.upload(sequence.image_embeds).to(self._image_rows.dtype)
                self._image_rows[index, offsets] = embeds
        device.upload(values, self._buffer)

    def _work(self) -> PaddedOutputs:
        ids, positions, cache_indices, cache_positions, seq_indices = self._planes
        embeds = embed(self._table, ids, self._last_tokens[seq_indices], self._image_rows)
        grid = Grid(
            embeds=embeds,
            positions=positions,
            cache_indices=cache_indices,
            cache_positions=cache_positions,
            logit_rows=self._logit_rows,
        )
        hidden, logits = self._forward(grid)
        return hidden, logits, likeliest_tokens(logits)
