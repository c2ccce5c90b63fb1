"""A device's cache of slots, with the live sequences kept at its lowest batch indices."""

import torch
from torch import Tensor

from triptych_backend.runtime.cache_ops import BLOCK_SIZE, CopySlot
from triptych_contract.manifest import LanguageSpec
from triptych_contract.step_shapes import StepShapes, bucket


class SlotCache:
    """`tensors` is [2 * layers, batch, heads, capacity, head size]: keys, then values, by layer.

    A decode step reads a slice of the first sequences, which is far cheaper than gathering them.
    Past a sequence's end it is zero, since a mask would not stop an earlier request's NaN.
    """

    def __init__(
        self,
        spec: LanguageSpec,
        shapes: StepShapes,
        dtype: torch.dtype,
        where: torch.device,
        num_blocks: int = 0,
    ) -> None:
        size = (
            2 * spec.layers,
            shapes.num_slots,
            spec.num_kv_heads,
            shapes.capacity,
            spec.head_size,
        )
        self.tensors = torch.zeros(size, dtype=dtype, device=where)
        self._blocks = self.tensors.new_empty(
            size[0], spec.num_kv_heads, num_blocks, BLOCK_SIZE, size[-1]
        )
        self.batch_index_of: dict[int, int] = {}
        self.lengths = [0] * shapes.num_slots
        # For an encoder and a decoder: how many of each sequence's first tokens are the source's.
        self.source_lengths: Tensor | None = None
        if spec.reads_source:
            self.source_lengths = torch.zeros(shapes.num_slots, dtype=torch.int64, device=where)

    def claim(self, slot: int, length: int) -> None:
        """Note that this slot's sequence is about to have `length` tokens."""
        index = self.batch_index_of.get(slot)
        if index is None:
            index = self.batch_index_of[slot] = self.lengths.index(0)
        self.lengths[index] = max(self.lengths[index], length)  # Wrong drafts need clearing too.

    def save(self, slot: int, start: int, blocks: Tensor) -> None:
        self._blocks[:, :, blocks] = self._in_blocks(slot, start, len(blocks))

    def restore(self, slot: int, start: int, blocks: Tensor) -> None:
        self.claim(slot, start + BLOCK_SIZE * len(blocks))
        self._in_blocks(slot, start, len(blocks)).copy_(self._blocks[:, :, blocks])

    def _in_blocks(self, slot: int, start: int, count: int) -> Tensor:
        tokens = self.tensors[:, self.batch_index_of[slot]].narrow(2, start, count * BLOCK_SIZE)
        return tokens.view(*tokens.shape[:2], count, BLOCK_SIZE, -1)

    def copy(self, op: CopySlot) -> None:
        self.claim(op.target, op.end)
        self._copy(
            self.batch_index_of[op.source], self.batch_index_of[op.target], slice(op.start, op.end)
        )

    def release(self, slot: int) -> None:
        index = self.batch_index_of.pop(slot, None)
        if index is not None:
            self._clear(index)

    def compact(self) -> None:
        """Move down the sequences that would make a decode step take a larger bucket."""
        batch_size = bucket(len(self.batch_index_of), len(self.lengths))
        if not any(self.lengths[batch_size:]):
            return
        for slot, index in self.batch_index_of.items():
            if index >= batch_size:
                free = self.lengths.index(0)
                length = self.lengths[index]
                self._copy(index, free, slice(length))
                self.batch_index_of[slot] = free
                self.lengths[free] = length
                self._clear(index)

    def _copy(self, index: int, other: int, tokens: slice) -> None:
        self.tensors[:, other, :, tokens] = self.tensors[:, index, :, tokens]
        if self.source_lengths is not None:
            self.source_lengths[other] = self.source_lengths[index]

    def _clear(self, index: int) -> None:
        length, self.lengths[index] = self.lengths[index], 0
        self.tensors[:, index, :, :length].zero_()
