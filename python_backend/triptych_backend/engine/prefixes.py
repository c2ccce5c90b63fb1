"""Reading a prompt's beginning once for all the requests that share it.

A block of rows is known by a hash of everything up to its end, image rows included. The decoder
keeps a copy of its keys and values, so a block outlives the sequence that it came from.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile

from triptych_backend.runtime.protocol import BLOCK_ROWS, Decoder, Segment


def block_keys(blocks: Iterable[Segment]) -> list[bytes]:
    digest, keys = hashlib.sha256(), []
    for block in blocks:
        digest.update(array("q", [len(block.ids), block.image_at, *block.ids]))
        if block.image_rows is not None:
            digest.update(block.image_rows.tobytes())
        keys.append(digest.digest())
    return keys


class PrefixCache:
    """The least recently used blocks go first, and a prefix loses its end before its beginning."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._room = decoder.traits.num_blocks
        self._blocks: OrderedDict[bytes, int] = OrderedDict()

    def worth_keeping(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        long_enough = BLOCK_ROWS * len(keys) >= self._decoder.traits.least_reused
        return keys[: self._room] if long_enough else ()

    def restore(self, keys: Sequence[bytes], slot: int, num_cached: int) -> int:
        """Give the slot what is known of its next rows. Returns how many it has then."""
        first = num_cached // BLOCK_ROWS
        blocks = [self._blocks[key] for key in takewhile(self._blocks.__contains__, keys[first:])]
        if not blocks or BLOCK_ROWS * (first + len(blocks)) < self._decoder.traits.least_reused:
            return num_cached
        self._decoder.restore(slot, first * BLOCK_ROWS, blocks)
        self._touch(keys)
        return BLOCK_ROWS * (first + len(blocks))

    def keep(self, keys: Sequence[bytes], slot: int, num_cached: int) -> None:
        self._touch(keys := keys[: num_cached // BLOCK_ROWS])
        known = [key in self._blocks for key in keys]
        for is_known, run in groupby(range(len(keys)), known.__getitem__):
            if not is_known:
                self._add(keys, list(run), slot)
        self._touch(keys)

    def _add(self, keys: Sequence[bytes], indices: list[int], slot: int) -> None:
        for index in indices:
            full = len(self._blocks) == self._room
            block = self._blocks.popitem(last=False)[1] if full else len(self._blocks)
            self._blocks[keys[index]] = block
        try:
            blocks = [self._blocks[keys[index]] for index in indices]
            self._decoder.keep(slot, indices[0] * BLOCK_ROWS, blocks)
        except Exception:  # Those blocks now hold anything.
            self._blocks.clear()
            raise

    def _touch(self, keys: Sequence[bytes]) -> None:
        for key in filter(self._blocks.__contains__, reversed(keys)):
            self._blocks.move_to_end(key)
