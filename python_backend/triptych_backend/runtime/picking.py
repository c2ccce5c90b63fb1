"""Choosing a token on the host. `device.picking` does the same for a batch, with the same draws.

A draw is two exponential races: among groups of tokens, and then within the group that won. Walking
the cumulative distribution would be simpler, but the last-bit differences between batch shapes move
its boundaries across whole rare tokens; in a race they matter only in a dead heat.
"""

import numpy as np
import numpy.typing as npt

from triptych_backend.arrays import Floats
from triptych_backend.runtime.protocol import Pick

LARGEST_LOGIT = 1e30
# A token's time comes from SplitMix64 of the key and its id, which any device can compute.
STRIDE = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
RANDOM_BITS = 23  # With a half added they are still exact in fp32, and strictly inside (0, 1).
GROUP_TOKENS = 256  # Group g runs under the id -1 - g.


def penalised(logits: Floats, pick: Pick) -> Floats:
    if pick.repeated or pick.lowered:
        logits = logits.copy()
        ids, factor = list(pick.repeated), pick.repetition_penalty
        old = logits[ids].astype(np.float64)
        worse = np.where(old < 0, old * factor, old / factor)
        logits[ids] = worse.clip(-LARGEST_LOGIT, LARGEST_LOGIT)
        logits[list(pick.lowered)] -= np.array(list(pick.lowered.values()), np.float32)
    return logits


def pick_token(logits: Floats, pick: Pick) -> int:
    logits = penalised(logits, pick)
    if not pick.temperature:
        return int(logits.argmax())
    weights = logits - logits.max()
    with np.errstate(over="ignore"):
        weights /= np.float32(pick.temperature)
    np.exp(weights, out=weights)
    if 0 < pick.top_k < len(logits):
        weights[logits < np.partition(logits, -pick.top_k)[-pick.top_k]] = 0
    if pick.top_p < 1:
        total = weights.sum(dtype=np.float64)
        # All the others together weigh less than what is cut off.
        falling = np.sort(weights[weights >= (1 - pick.top_p) * total / (2 * len(weights))])[::-1]
        last = np.searchsorted(falling.cumsum(dtype=np.float64), pick.top_p * total)
        weights[weights < falling[min(last, len(falling) - 1)]] = 0
    sums = np.add.reduceat(weights, np.arange(0, len(weights), GROUP_TOKENS))
    first = GROUP_TOKENS * int((sums / _times(pick.key, -1 - np.arange(len(sums)))).argmax())
    ids = np.arange(first, min(first + GROUP_TOKENS, len(weights)))
    return first + int((weights[ids] / _times(pick.key, ids)).argmax())


def _times(key: int, ids: npt.NDArray[np.int64]) -> Floats:
    bits = ids.astype(np.uint64) * np.uint64(STRIDE) + np.uint64(key)
    for shift, factor in ROUNDS:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    uniform = (bits >> np.uint64(64 - RANDOM_BITS)).astype(np.float32) + np.float32(0.5)
    times: Floats = -np.log(uniform * np.float32(2.0**-RANDOM_BITS))
    return times
