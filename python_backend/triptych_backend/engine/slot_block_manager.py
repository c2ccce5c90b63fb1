"""Blocks on a runtime whose cache has a contiguous slot for each sequence.

Sequences hold blocks as they do in a paged cache, but each has its own copy of the content, so
every reference uses a block. A block that nobody holds has no slot, and is findable only if it was
saved in the runtime's prefix store, which has `max_cached_blocks` places.
"""

from collections import OrderedDict
from itertools import groupby

from triptych_backend.engine.block_manager import AnySequence, BlockManager
from triptych_backend.runtime.cache_ops import (
    BLOCK_SIZE,
    CopySlot,
    ReleaseSlot,
    RestoreBlocks,
    SaveBlocks,
    blocks_for,
)


class SlotBlockManager(BlockManager):
    def __init__(self, num_blocks: int, max_cached_blocks: int, min_prefix_tokens: int = 0) -> None:
        # The store is memory of its own, so its blocks are numbered beside the slots'.
        super().__init__(num_blocks + max_cached_blocks, max_cached_blocks, min_prefix_tokens)
        self.num_blocks = num_blocks
        self._holders: dict[int, AnySequence] = {}
        # A block keeps its place while it is held again, so a popular prefix is saved only once.
        self._place_of: OrderedDict[int, int] = OrderedDict()
        self._free_places = list(reversed(range(max_cached_blocks)))

    def num_needed(self, sequence: AnySequence, prefix: list[int]) -> int:
        return blocks_for(len(sequence.token_ids))

    def most_needed(self, sequence: AnySequence, prefix: list[int]) -> int:
        return self.num_needed(sequence, prefix)

    def least_freed_by(self, sequence: AnySequence) -> int:
        return len(sequence.blocks)

    def allocate(self, sequence: AnySequence, prefix: list[int]) -> None:
        # Whoever holds a block also has the content of all those before it.
        held = [index for index, block in enumerate(prefix) if block in self._references]
        num_copied = held[-1] + 1 if held else 0
        if num_copied:
            source = self._holder_of(prefix[num_copied - 1], num_copied - 1)
            self._ops.append(CopySlot(source, sequence.index, start=0, end=num_copied * BLOCK_SIZE))
        if places := [self._place_of[block] for block in prefix[num_copied:]]:
            self._ops.append(RestoreBlocks(sequence.index, num_copied * BLOCK_SIZE, places))
        super().allocate(sequence, prefix)
        self._holders[sequence.index] = sequence

    def can_fork(self, parent: AnySequence, child: AnySequence) -> bool:
        return blocks_for(parent.num_computed) - len(child.blocks) <= self.num_free

    def fork(self, parent: AnySequence, child: AnySequence) -> None:
        num_same = 0
        for own, inherited in zip(child.blocks, parent.blocks, strict=False):
            if own != inherited:
                break
            num_same += 1
        start, end = num_same * BLOCK_SIZE, parent.num_computed
        if start < end:
            self._ops.append(CopySlot(parent.index, child.index, start, end))
        super().fork(parent, child)
        self._holders[child.index] = child

    def release(self, sequence: AnySequence) -> None:
        self._save(sequence)
        self._ops.append(ReleaseSlot(sequence.index))
        del self._holders[sequence.index]
        super().release(sequence)

    def _holder_of(self, block: int, index: int) -> int:
        holders = self._holders.items()
        return next(slot for slot, one in holders if one.blocks[index : index + 1] == [block])

    def _save(self, sequence: AnySequence) -> None:
        """Those of its first blocks that are findable, and that no other slot holds."""
        blocks = sequence.blocks[: self._max_cached]
        if sequence.num_published * BLOCK_SIZE < self._min_prefix_tokens:
            return
        self._touch(blocks)
        unsaved = {
            index
            for index, block in enumerate(blocks)
            if block in self._hash_of
            and self._references[block] == 1
            and block not in self._place_of
        }
        for is_unsaved, run in groupby(range(len(blocks)), unsaved.__contains__):
            if is_unsaved:
                indices = list(run)
                places = [self._new_place(blocks[index]) for index in indices]
                self._ops.append(SaveBlocks(sequence.index, indices[0] * BLOCK_SIZE, places))
        self._touch(blocks)

    def _touch(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            if block in self._place_of:
                self._place_of.move_to_end(block)

    def _new_place(self, block: int) -> int:
        if not self._free_places:
            oldest = next(iter(self._place_of))
            if oldest in self._cached:
                self._evict(oldest)
            else:
                self._free_places.append(self._place_of.pop(oldest))
        self._place_of[block] = self._free_places.pop()
        return self._place_of[block]

    def _evict(self, block: int) -> None:
        super()._evict(block)
        if block in self._place_of:
            self._free_places.append(self._place_of.pop(block))

    def _count(self, block: int, change: int) -> None:
        num_used = self.num_used + change
        super()._count(block, change)
        self.num_used = num_used

    def _is_findable(self, block: int) -> bool:
        return block in self._place_of

    def _copy_cost(self) -> int:
        return 0

    def _copy(self, source: int, target: int) -> None:
        """Its slot has the content already, and only the block's number changes."""
