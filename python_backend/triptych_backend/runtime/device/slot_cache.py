"""A device's cache of slots, with the live sequences kept in its lowest lines."""

import torch
from torch import Tensor

from triptych_backend.runtime.cache_ops import BLOCK_SIZE, CopySlot
from triptych_contract.manifest import LanguageSpec
from triptych_contract.step_shapes import StepShapes, bucket


class SlotCache:
    """`tensors` is [2 * layers, lines, heads, capacity, head size]: keys, then values, by layer.

    A decode step reads a slice of the first lines, which is far cheaper than gathering them. Rows
    past a line's length are zero: a mask would not stop a NaN that an earlier request left there.
    """

    def __init__(
        self,
        spec: LanguageSpec,
        shapes: StepShapes,
        dtype: torch.dtype,
        where: torch.device,
        num_blocks: int = 0,
    ) -> None:
        size = (2 * spec.layers, shapes.lines, spec.num_kv_heads, shapes.capacity, spec.head_size)
        self.tensors = torch.zeros(size, dtype=dtype, device=where)
        self._blocks = self.tensors.new_empty(
            size[0], spec.num_kv_heads, num_blocks, BLOCK_SIZE, size[-1]
        )
        self.line_of: dict[int, int] = {}
        self.lengths = [0] * shapes.lines
        # For an encoder and a decoder: how many of each line's first rows are the source's.
        self.source_lengths: Tensor | None = None
        if spec.reads_source:
            self.source_lengths = torch.zeros(shapes.lines, dtype=torch.int64, device=where)

    def claim(self, slot: int, length: int) -> None:
        """Note that this slot's sequence is about to have `length` rows."""
        if (line := self.line_of.get(slot)) is None:
            line = self.line_of[slot] = self.lengths.index(0)
        self.lengths[line] = max(self.lengths[line], length)  # Wrong drafts need clearing too.

    def save(self, slot: int, start: int, blocks: Tensor) -> None:
        self._blocks[:, :, blocks] = self._in_blocks(slot, start, len(blocks))

    def restore(self, slot: int, start: int, blocks: Tensor) -> None:
        self.claim(slot, start + BLOCK_SIZE * len(blocks))
        self._in_blocks(slot, start, len(blocks)).copy_(self._blocks[:, :, blocks])

    def _in_blocks(self, slot: int, start: int, count: int) -> Tensor:
        rows = self.tensors[:, self.line_of[slot]].narrow(2, start, count * BLOCK_SIZE)
        return rows.view(*rows.shape[:2], count, BLOCK_SIZE, -1)

    def copy(self, op: CopySlot) -> None:
        self.claim(op.target, op.end)
        self._copy(self.line_of[op.source], self.line_of[op.target], slice(op.start, op.end))

    def release(self, slot: int) -> None:
        if (line := self.line_of.pop(slot, None)) is not None:
            self._clear(line)

    def compact(self) -> None:
        """Move down the sequences that would make a decode step take a larger bucket."""
        room = bucket(len(self.line_of), len(self.lengths))
        if not any(self.lengths[room:]):
            return
        for slot, line in self.line_of.items():
            if line >= room:
                free, length = self.lengths.index(0), self.lengths[line]
                self._copy(line, free, slice(length))
                self.line_of[slot], self.lengths[free] = free, length
                self._clear(line)

    def _copy(self, line: int, other: int, rows: slice) -> None:
        self.tensors[:, other, :, rows] = self.tensors[:, line, :, rows]
        if self.source_lengths is not None:
            self.source_lengths[other] = self.source_lengths[line]

    def _clear(self, line: int) -> None:
        length, self.lengths[line] = self.lengths[line], 0
        self.tensors[:, line, :, :length].zero_()
