"""Paged attention and the cache write, as kernels in the Triton language.

No grid depends on what a step holds, only on its token bucket, so they can all be captured.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from triptych_backend.runtime.attention.tiles import TILE_FIELDS, TileShape
from triptych_backend.runtime.cache_ops import BLOCK_SIZE
from triptych_models.layers.ops import CausalAttention, QueryKeyNorm
from triptych_models.layers.rotary import CosSin

# Of the keys that one pass of the loop holds. Several passes' keys and values are in shared memory
# at once, of which the smaller GPUs have 99 KiB.
_KEY_BYTES_PER_PASS = 8192


@triton.jit
def _rms_norm(
    low: tl.tensor,
    high: tl.tensor,
    scales: tl.tensor,
    real: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of heads that come as two halves, padded with zeros. `scales` points to the first half's."""
    low, high = low.to(tl.float32), high.to(tl.float32)
    size = tl.sqrt(tl.sum(low * low + high * high, axis=-1, keep_dims=True) / SIZE + eps)
    low = low / size * tl.load(scales, mask=real, other=0.0)
    high = high / size * tl.load(scales + SIZE // 2, mask=real, other=0.0)
    return low, high


@triton.jit
def store_kernel(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cache_slots: tl.tensor,
    query_scales: tl.tensor,
    key_scales: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    ROTARY: tl.constexpr,
    NORMED: tl.constexpr,
) -> None:
    """One token and key head: stores its key and value, and rotates its queries in place.

    With `NORMED`, the key and the queries go through an RMS norm before they are rotated.
    """
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(cache_slots + token).to(tl.int64)
    if slot < 0:  # The token is padding.
        return
    # A rotation pairs each channel of a head's first half with one of its second.
    HALF: tl.constexpr = SIZE // 2
    channels = tl.arange(0, PADDED_HALF)
    in_low, in_high = channels < HALF, channels < SIZE - HALF
    row = qkv + token * (HEADS + 2 * KV_HEADS) * SIZE
    key = row + (HEADS + kv_head) * SIZE + channels
    low = tl.load(key, mask=in_low, other=0.0)
    high = tl.load(key + HALF, mask=in_high, other=0.0)
    if ROTARY:
        if NORMED:
            low, high = _rms_norm(low, high, key_scales + channels, in_low, eps, SIZE)
        cosine = tl.load(cos + token * SIZE + HALF + channels, mask=in_low)
        sine = tl.load(sin + token * SIZE + HALF + channels, mask=in_low)
        low, high = low * cosine - high * sine, high * cosine + low * sine

        GROUP: tl.constexpr = HEADS // KV_HEADS
        members = tl.arange(0, PADDED_GROUP)[:, None]
        queries = row + (kv_head * GROUP + members) * SIZE + channels[None, :]
        real = (members < GROUP) & in_low[None, :]
        first = tl.load(queries, mask=real, other=0.0)
        second = tl.load(queries + HALF, mask=real, other=0.0)
        if NORMED:
            scales = query_scales + channels[None, :]
            first, second = _rms_norm(first, second, scales, in_low[None, :], eps, SIZE)
        # Several threads may hold one element, and all must have read it before any writes.
        tl.debug_barrier()
        tl.store(queries, first * cosine[None, :] - second * sine[None, :], mask=real)
        tl.store(queries + HALF, second * cosine[None, :] + first * sine[None, :], mask=real)
    place = (slot * KV_HEADS + kv_head) * SIZE + channels
    value = key + KV_HEADS * SIZE
    tl.store(keys + place, low, mask=in_low)
    tl.store(keys + place + HALF, high, mask=in_high)
    tl.store(values + place, tl.load(value, mask=in_low), mask=in_low)
    tl.store(values + place + HALF, tl.load(value + HALF, mask=in_high), mask=in_high)


@triton.jit
def attend_kernel(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    log2_scale: float,
    window: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS_PER_PASS: tl.constexpr,
    SPLITS: tl.constexpr,
    WINDOWED: tl.constexpr,
    BLOCK: tl.constexpr,
    FIELDS: tl.constexpr,
) -> None:
    """One tile, key head and share of the keys, with a running softmax in base 2.

    `out` is [tokens, heads, splits, size]. With several splits, `log_totals` gets each one's
    weight, for `merge_kernel`. With a `window`, keys that no token of the tile sees are not read.
    """
    tile = tiles + tl.program_id(0) * FIELDS
    kv_head, split = tl.program_id(1), tl.program_id(2)
    num_tokens = tl.load(tile + 1)
    if num_tokens == 0:
        return
    first_token, table = tl.load(tile), block_tables + tl.load(tile + 2)

    GROUP: tl.constexpr = HEADS // KV_HEADS
    rows, channels = tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE)
    tokens = (first_token + rows // GROUP).to(tl.int64)
    heads = kv_head * GROUP + rows % GROUP
    real_rows, real_channels = rows // GROUP < num_tokens, channels < SIZE
    real = real_rows[:, None] & real_channels[None, :]
    query_rows = (tokens * (HEADS + 2 * KV_HEADS) + heads) * SIZE
    queries = tl.load(qkv + query_rows[:, None] + channels[None, :], mask=real, other=0.0)
    first_position = tl.load(positions + first_token)
    own_positions = first_position + rows // GROUP

    length = first_position + num_tokens
    first_key = 0
    if WINDOWED:
        first_key = tl.maximum(0, first_position - window + 1)
    share = tl.cdiv(length - first_key, SPLITS * KEYS_PER_PASS) * KEYS_PER_PASS
    begin = first_key + split * share
    end = tl.minimum(length, begin + share)
    # Finite, so that a row that has seen no key yet makes no NaN.
    largest = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_SIZE], tl.float32)
    for start in range(begin, end, KEYS_PER_PASS):
        others = start + tl.arange(0, KEYS_PER_PASS)
        written = others < end
        blocks = tl.load(table + others // BLOCK, mask=written, other=0).to(tl.int64)
        key_rows = ((blocks * BLOCK + others % BLOCK) * KV_HEADS + kv_head) * SIZE
        places = key_rows[:, None] + channels[None, :]
        readable = written[:, None] & real_channels[None, :]
        some_keys = tl.load(keys + places, mask=readable, other=0.0)
        scores = tl.dot(queries, tl.trans(some_keys), input_precision="ieee") * log2_scale
        seen = others[None, :] <= own_positions[:, None]
        if WINDOWED:
            seen &= others[None, :] > own_positions[:, None] - window
        scores = tl.where(seen, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_largest[:, None])
        shrink = tl.exp2(largest - new_largest)
        some_values = tl.load(values + places, mask=readable, other=0.0)
        mixed *= shrink[:, None]
        mixed += tl.dot(weights.to(some_values.dtype), some_values, input_precision="ieee")
        total = total * shrink + tl.sum(weights, axis=1)
        largest = new_largest

    # The total is at least 1 once a key has been seen, and a split may have none.
    total = tl.where(total == 0, 1.0, total)
    out_rows = (tokens * HEADS + heads) * SPLITS + split
    tl.store(out + out_rows[:, None] * SIZE + channels[None, :], mixed / total[:, None], mask=real)
    if SPLITS > 1:
        tl.store(log_totals + out_rows, largest + tl.log2(total), mask=real_rows)


@triton.jit
def merge_kernel(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    FIELDS: tl.constexpr,
) -> None:
    """One tile and head: the mean of its splits' results, by their weights."""
    tile, head = tiles + tl.program_id(0) * FIELDS, tl.program_id(1)
    first_token = tl.load(tile)
    channels = tl.arange(0, PADDED_SIZE)
    for token in range(first_token, first_token + tl.load(tile + 1)):
        row = token * HEADS + head
        part_rows = row * SPLITS + tl.arange(0, SPLITS)
        logs = tl.load(log_totals + part_rows)
        weights = tl.exp2(logs - tl.max(logs, axis=0))
        places = part_rows[:, None] * SIZE + channels[None, :]
        results = tl.load(parts + places, mask=channels[None, :] < SIZE, other=0.0)
        mean = tl.sum(results * weights[:, None], axis=0) / tl.sum(weights, axis=0)
        tl.store(out + row * SIZE + channels, mean, mask=channels < SIZE)


@dataclass(kw_only=True)
class KernelAttention:
    """All its tensors are fixed buffers, with an entry for each token of the bucket or each tile.

    A padding token has a negative cache slot and is in no tile, so its row of `out` is left alone.
    """

    cache: Tensor
    positions: Tensor
    cache_slots: Tensor
    block_tables: Tensor
    tiles: Sequence[tuple[TileShape, Tensor]]
    out: Tensor

    def attend(
        self,
        op: CausalAttention,
        qkv: Tensor,
        rotation: CosSin | None = None,
        norm: QueryKeyNorm | None = None,
    ) -> Tensor:
        """With a `rotation`, it first turns the keys, and the queries in place.

        A `norm` comes before that, and only with a rotation.
        """
        keys, values = self.cache[op.layer]
        cos, sin = rotation or (qkv, qkv)  # A pointer that is not read must still be given.
        store_kernel[len(qkv), op.kv_heads](
            qkv,
            cos,
            sin,
            keys,
            values,
            self.cache_slots,
            query_scales=norm.query if norm else qkv,
            key_scales=norm.key if norm else qkv,
            eps=norm.eps if norm else 0.0,
            HEADS=op.heads,
            KV_HEADS=op.kv_heads,
            SIZE=op.head_size,
            PADDED_HALF=triton.next_power_of_2(op.head_size - op.head_size // 2),
            PADDED_GROUP=triton.next_power_of_2(op.heads // op.kv_heads),
            ROTARY=rotation is not None,
            NORMED=norm is not None,
            num_warps=1,
        )
        for shape, tiles in self.tiles:
            self._attend_tiles(op, qkv, shape, tiles)
        return self.out

    def _attend_tiles(
        self, op: CausalAttention, qkv: Tensor, shape: TileShape, tiles: Tensor
    ) -> None:
        keys, values = self.cache[op.layer]
        padded_size = max(16, triton.next_power_of_2(op.head_size))
        keys_per_pass = _KEY_BYTES_PER_PASS // (padded_size * qkv.element_size())
        parts = log_totals = self.out
        if shape.splits > 1:
            log_totals = qkv.new_empty(len(qkv), op.heads, shape.splits, dtype=torch.float32)
            parts = log_totals.new_empty(*log_totals.shape, op.head_size)
        attend_kernel[shape.count, op.kv_heads, shape.splits](
            qkv,
            keys,
            values,
            parts,
            log_totals,
            self.positions,
            tiles,
            self.block_tables,
            op.scale * math.log2(math.e),
            window=op.window or 0,
            HEADS=op.heads,
            KV_HEADS=op.kv_heads,
            SIZE=op.head_size,
            PADDED_SIZE=padded_size,
            ROWS=shape.rows,
            KEYS_PER_PASS=min(64, max(16, keys_per_pass)),
            SPLITS=shape.splits,
            WINDOWED=bool(op.window),
            BLOCK=BLOCK_SIZE,
            FIELDS=TILE_FIELDS,
            num_warps=4,
            num_stages=3,
        )
        if shape.splits > 1:
            merge_kernel[shape.count, op.heads](
                parts,
                log_totals,
                self.out,
                tiles,
                HEADS=op.heads,
                SIZE=op.head_size,
                PADDED_SIZE=padded_size,
                SPLITS=shape.splits,
                FIELDS=TILE_FIELDS,
                num_warps=1,
            )
