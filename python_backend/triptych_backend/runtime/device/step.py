"""One shape of the language model's step, on fixed buffers, so that it can be captured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from triptych_backend.runtime.device.cache import DeviceCache
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.protocol import Segment
from triptych_contract.step_shapes import Kind, StepShape

# In place of a token. It may be looked up before the host sees it, so it is also a valid index.
NOT_FINITE = -1
_IMAGE_ROW = -1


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


class Table(Protocol):
    """Token embeddings, [vocab, width]: a tensor, or a rank's share that acts as the whole."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def nbytes(self) -> int: ...

    def __getitem__(self, ids: Tensor, /) -> Tensor: ...


class LanguageNetwork(Protocol):
    weight_bytes: int  # 0 where it is not known.
    embeds_dtype: torch.dtype
    cache_dtype: torch.dtype

    def prepare(self, shape: StepShape, cache: DeviceCache, first_line: int) -> Forward:
        """Unless it is of fresh prompts, the grid's lines are the cache's from `first_line` on."""


class Step:
    def __init__(
        self, shape: StepShape, forward: Forward, table: Table, spare_row: int, device: Device
    ) -> None:
        self.shape = shape
        self._forward = forward
        self._table = table
        self._device = device
        # One buffer, so that one copy fills it: ids, positions, cache lines and rows; logit rows.
        grid, cells = (shape.lines, shape.columns), shape.lines * shape.columns
        self._blank = np.zeros(4 * cells + shape.logits, np.int64)
        self._blank[3 * cells : 4 * cells] = spare_row
        self._buffer = device.upload(self._blank)
        self._cells = self._buffer[: 4 * cells].view(4, *grid).unbind()
        self._logit_rows = self._buffer[4 * cells :]
        self._image_rows = (
            None
            if shape.kind is Kind.DECODE
            else self._buffer.new_zeros(*grid, table.shape[1], dtype=table.dtype)
        )
        self._replay = None if shape.kind is Kind.CHUNK else device.capture(self._work)

    def run(self) -> StepOutputs:
        return self._replay() if self._replay else self._work()

    def fill_decode(self, lines: list[int], rows: list[int], tokens: list[int] | Tensor) -> None:
        """`tokens` has one for each of `lines`; on the device, one for every line of the cache."""
        values = self._blank.copy()
        ids, positions, cache_lines, cache_rows, logit_rows = values.reshape(5, -1)
        at = np.array(lines)
        ids[at] = tokens if isinstance(tokens, list) else 0
        positions[at] = cache_rows[at] = rows
        cache_lines[at] = logit_rows[at] = at
        self._device.upload(values, self._buffer)
        if isinstance(tokens, Tensor):
            self._buffer[: len(ids)] = tokens[: len(ids)]

    def fill_prefill(self, segments: Sequence[Segment], lines: list[int]) -> None:
        assert self._image_rows is not None
        shape, values = self.shape, self._blank.copy()
        cells = values[: -shape.logits].reshape(4, shape.lines, shape.columns)
        ids, positions, cache_lines, cache_rows = cells
        logit_rows = values[-shape.logits :].reshape(shape.lines, -1)
        for index, (segment, line) in enumerate(zip(segments, lines, strict=True)):
            count, at = len(segment), segment.image_at
            skip = count - len(segment.ids)
            ids[index, :count] = [*segment.ids[:at], *[_IMAGE_ROW] * skip, *segment.ids[at:]]
            rows = np.arange(segment.start, segment.start + count)
            positions[index, :count] = cache_rows[index, :count] = rows
            cache_lines[index] = line
            end = index * shape.columns + count
            logit_rows[index] = np.arange(end - logit_rows.shape[1], end)
            if segment.image_rows is not None:
                self._device.upload(segment.image_rows, self._image_rows[index, at : at + skip])
        self._device.upload(values, self._buffer)

    def _work(self) -> StepOutputs:
        ids, positions, cache_lines, cache_rows = self._cells
        if self._image_rows is None:
            embeds = self._table[ids]
        else:
            text = self._table[ids.clamp(min=0)]
            embeds = torch.where((ids == _IMAGE_ROW)[..., None], self._image_rows, text)
        grid = Grid(embeds, positions, cache_lines, cache_rows, self._logit_rows)
        hidden, logits = self._forward(grid)
        best, tokens = logits.max(-1)
        return hidden, logits, tokens.masked_fill(~best.isfinite(), NOT_FINITE)
