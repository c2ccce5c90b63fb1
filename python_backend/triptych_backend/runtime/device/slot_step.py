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
from triptych_backend.runtime.slots import Segment
from triptych_contract.step_shapes import Kind, StepShape

# The planes of a step's buffer: ids, positions, cache lines, cache rows and sequence indices.
_PLANES = 5


@dataclass(frozen=True)
class Grid:
    """A step's inputs. `embeds` is [lines, columns, width], and the next three [lines, columns].

    A cell's keys and values go to `cache_rows` of `cache_lines`. `logit_rows` counts cells.
    """

    embeds: Tensor
    positions: Tensor
    cache_lines: Tensor
    cache_rows: Tensor
    logit_rows: Tensor


# Gives hidden [lines, columns, width] and fp32 logits [logit rows, vocab], and fills the cache.
Forward = Callable[[Grid], tuple[Tensor, Tensor]]

# Those two, and each logit row's best token or NOT_FINITE. They last until any other step runs.
StepOutputs = tuple[Tensor, Tensor, Tensor]


class LanguageNetwork(Protocol):
    weight_bytes: int  # 0 where it is not known.
    embeds_dtype: torch.dtype
    cache_dtype: torch.dtype

    def prepare(self, shape: StepShape, cache: SlotCache, first_line: int) -> Forward:
        """Unless it is of fresh prompts, the grid's lines are the cache's from `first_line` on."""


class Step:
    def __init__(
        self,
        shape: StepShape,
        forward: Forward,
        table: Table,
        last_tokens: Tensor,
        spare_row: int,
        device: Device,
    ) -> None:
        self.shape = shape
        self._forward = forward
        self._table = table
        self._last_tokens = last_tokens
        self._device = device
        # One buffer, so that one copy fills it: the planes, and then the logit rows.
        grid, cells = (shape.lines, shape.columns), shape.lines * shape.columns
        self._blank = np.zeros(_PLANES * cells + shape.logits, np.int64)
        self._blank[3 * cells : 4 * cells] = spare_row
        self._buffer = device.upload(self._blank)
        self._planes = self._buffer[: _PLANES * cells].view(_PLANES, *grid).unbind()
        self._logit_rows = self._buffer[_PLANES * cells :]
        self._image_rows = None
        if shape.kind is not Kind.DECODE:
            self._image_rows = self._buffer.new_zeros(*grid, table.shape[1], dtype=table.dtype)
        self.run: Callable[[], StepOutputs] = self._work
        if shape.kind is not Kind.CHUNK:
            self.run = device.capture_if_possible(self._work, "The language model")

    def fill_decode(self, segments: Sequence[Segment], lines: list[int]) -> None:
        values = self._blank.copy()
        ids, positions, cache_lines, cache_rows, seq_indices, logit_rows = values.reshape(
            _PLANES + 1, -1
        )
        at = np.array(lines)
        ids[at] = [one.token_ids[0] for one in segments]
        positions[at] = cache_rows[at] = [one.start for one in segments]
        seq_indices[at] = [one.slot for one in segments]
        cache_lines[at] = logit_rows[at] = at
        self._device.upload(values, self._buffer)

    def fill_prefill(self, segments: Sequence[Segment], lines: list[int]) -> None:
        assert self._image_rows is not None
        shape, values, device = self.shape, self._blank.copy(), self._device
        planes = values[: -shape.logits].reshape(_PLANES, shape.lines, shape.columns)
        ids, positions, cache_lines, cache_rows, _ = planes
        logit_rows = values[-shape.logits :].reshape(shape.lines, -1)
        for index, (segment, line) in enumerate(zip(segments, lines, strict=True)):
            count = len(segment)
            ids[index, :count] = segment.token_ids
            rows = np.arange(segment.start, segment.start + count)
            positions[index, :count] = cache_rows[index, :count] = rows
            cache_lines[index] = line
            end = index * shape.columns + count
            logit_rows[index] = np.arange(end - logit_rows.shape[1], end)
            if segment.image_embeds is not None:
                columns = device.upload(np.flatnonzero(segment.token_ids == IMAGE))
                embeds = device.upload(segment.image_embeds).to(self._image_rows.dtype)
                self._image_rows[index, columns] = embeds
        device.upload(values, self._buffer)

    def _work(self) -> StepOutputs:
        ids, positions, cache_lines, cache_rows, seq_indices = self._planes
        embeds = embed(self._table, ids, self._last_tokens[seq_indices], self._image_rows)
        grid = Grid(embeds, positions, cache_lines, cache_rows, self._logit_rows)
        hidden, logits = self._forward(grid)
        return hidden, logits, likeliest_tokens(logits)
