"""The two races of a draw as one kernel, in the place of some fifty small operations."""

import triton
import triton.language as tl
from torch import Tensor

from triptych_backend.runtime.sampling import GROUP_TOKENS, RANDOM_BITS, ROUNDS, STRIDE

_GROUPS_PER_PASS = 32
_STRIDE = tl.constexpr(STRIDE)
_UNUSED_BITS = tl.constexpr(64 - RANDOM_BITS)
_LAST_BIT = tl.constexpr(2.0**-RANDOM_BITS)
_SHIFT_1, _FACTOR_1 = map(tl.constexpr, ROUNDS[0])
_SHIFT_2, _FACTOR_2 = map(tl.constexpr, ROUNDS[1])


@triton.jit
def _times(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = ids.to(tl.int64).to(tl.uint64) * _STRIDE + key
    bits = (bits ^ (bits >> _SHIFT_1)) * _FACTOR_1
    bits = (bits ^ (bits >> _SHIFT_2)) * _FACTOR_2
    return -tl.log(((bits >> _UNUSED_BITS).to(tl.float32) + 0.5) * _LAST_BIT)


@triton.jit
def race_kernel(
    weights: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS_PER_PASS: tl.constexpr,
) -> None:
    """One draw."""
    draw = tl.program_id(0).to(tl.int64)
    row, key = weights + draw * VOCAB, tl.load(keys + draw).to(tl.uint64)
    places = tl.arange(0, GROUP)
    # Each lane keeps the best of the groups that it has seen.
    best_speeds = tl.full([GROUPS_PER_PASS], -1.0, tl.float32)
    best_groups = tl.zeros([GROUPS_PER_PASS], tl.int32)
    for first in range(0, tl.cdiv(VOCAB, GROUP), GROUPS_PER_PASS):
        groups = first + tl.arange(0, GROUPS_PER_PASS)
        members = groups[:, None] * GROUP + places[None, :]
        sums = tl.sum(tl.load(row + members, mask=members < VOCAB, other=0.0), axis=1)
        speeds = sums / _times(key, -1 - groups)
        is_better = speeds > best_speeds
        best_groups = tl.where(is_better, groups, best_groups)
        best_speeds = tl.where(is_better, speeds, best_speeds)
    is_winner = tl.arange(0, GROUPS_PER_PASS) == tl.argmax(best_speeds, axis=0)
    start = tl.sum(tl.where(is_winner, best_groups, 0), axis=0) * GROUP
    ids = start + places
    own_speeds = tl.load(row + ids, mask=ids < VOCAB, other=0.0) / _times(key, ids)
    tl.store(out + draw, start + tl.argmax(own_speeds, axis=0))


def race(weights: Tensor, keys: Tensor) -> Tensor:
    out = keys.new_empty(keys.shape)
    race_kernel[(len(weights),)](
        weights.contiguous(),
        keys,
        out,
        VOCAB=weights.shape[1],
        GROUP=GROUP_TOKENS,
        GROUPS_PER_PASS=_GROUPS_PER_PASS,
        num_warps=8,
    )
    return out
