"""How a step's tokens are divided among the attention kernel's programs.

A tile is a run of one sequence's tokens: its first token's place in the batch, their number, and
where the sequence's block table starts. Decoding sequences and drafts take short tiles, and prompts
long ones. A token bucket has a fixed number of each, and those that are not needed stay empty, so
one CUDA graph serves any mix.
"""

from dataclasses import dataclass

import numpy as np

from triptych_backend.arrays import Ints
from triptych_backend.runtime.batch import ForwardBatch

TILE_FIELDS = 3
# A tile has a row for each token and each of the heads that share a key. Tensor cores need 16.
_SHORT_ROWS = 16
_LONG_ROWS = 64
# Up to this many tokens, cutting a prompt into short tiles costs less than a second launch.
_MOST_TOKENS_IN_SHORT_TILES = 16
# With fewer programs than about two for each multiprocessor, a tile's keys are split among more.
_WANTED_PROGRAMS = 256
_MOST_SPLITS = 8


@dataclass(frozen=True, kw_only=True)
class TileShape:
    count: int
    rows: int
    tokens: int
    splits: int = 1


def tile_shapes(bucket: int, max_sequences: int, heads: int, kv_heads: int) -> list[TileShape]:
    """The short tiles of this token bucket, and its long ones if it has any."""
    group = heads // kv_heads
    least_rows = 1 << (group - 1).bit_length()
    short_rows, long_rows = max(_SHORT_ROWS, least_rows), max(_LONG_ROWS, least_rows)
    only_short = bucket <= _MOST_TOKENS_IN_SHORT_TILES
    num_short = bucket if only_short else min(bucket, max_sequences)
    splits = min(_MOST_SPLITS, max(1, _WANTED_PROGRAMS // (num_short * kv_heads)))
    short = TileShape(
        count=num_short,
        rows=short_rows,
        tokens=short_rows // group,
        splits=1 << (splits.bit_length() - 1),
    )
    if only_short:
        return [short]
    # Each prompt may end in a tile that is not full.
    num_prompts = min(max_sequences, bucket // (short.tokens + 1))
    long_tokens = long_rows // group
    count = bucket // long_tokens + num_prompts
    return [short, TileShape(count=count, rows=long_rows, tokens=long_tokens)]


def fill_tiles(batch: ForwardBatch, shapes: list[TileShape], tiles: list[Ints]) -> None:
    """`tiles` has an array of zeros for each shape, [count, TILE_FIELDS]."""
    lengths = batch.query_lengths
    if len(shapes) == 1:
        _cut(batch, lengths, shapes[0].tokens, tiles[0])
        return
    is_short = lengths <= shapes[0].tokens
    _cut(batch, np.where(is_short, lengths, 0), shapes[0].tokens, tiles[0])
    if not is_short.all():
        _cut(batch, np.where(is_short, 0, lengths), shapes[1].tokens, tiles[1])


def _cut(batch: ForwardBatch, lengths: Ints, size: int, tiles: Ints) -> None:
    counts = -(-lengths // size)
    owners = np.arange(len(lengths)).repeat(counts)
    before = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * size
    # Later tiles read more keys, so they go first, and the quick ones fill the GPU at the end.
    used = tiles[: len(owners)][::-1]
    used[:, 0] = batch.query_starts[owners] + before
    used[:, 1] = np.minimum(size, lengths[owners] - before)
    used[:, 2] = owners * batch.block_tables.shape[1]
