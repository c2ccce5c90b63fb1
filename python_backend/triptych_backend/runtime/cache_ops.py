"""What a block manager asks of the cache between two steps. They are carried out in order."""

from typing import NamedTuple

BLOCK_SIZE = 16  # In tokens, on every runtime so far.


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class CopyBlock(NamedTuple):
    """For a paged cache: a sequence is about to write to a block that it shares."""

    source: int
    target: int


class CopySlot(NamedTuple):
    """The target gets the source's tokens from `start` to `end`. It has the earlier ones."""

    source: int
    target: int
    start: int
    end: int


class SaveBlocks(NamedTuple):
    """Copy a slot's tokens from `start` on to these places of the prefix store, a block each."""

    slot: int
    start: int
    places: list[int]


class RestoreBlocks(NamedTuple):
    """The reverse of `SaveBlocks`: it is then as if the slot had computed those tokens."""

    slot: int
    start: int
    places: list[int]


class ReleaseSlot(NamedTuple):
    slot: int


CacheOp = CopyBlock | CopySlot | SaveBlocks | RestoreBlocks | ReleaseSlot
