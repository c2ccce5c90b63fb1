"""Choosing a batch of tokens on the device, by the rules and draws of `runtime.picking`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.picking import (
    GROUP_TOKENS,
    LARGEST_LOGIT,
    RANDOM_BITS,
    ROUNDS,
    STRIDE,
)
from triptych_backend.runtime.protocol import Pick


def pick_tokens(logits: Tensor, picks: Sequence[Pick], device: Device) -> Tensor:
    """logits [picks, vocab], which are overwritten -> tokens. Nothing here waits for the device."""
    _penalise(logits, picks, device)
    best, likeliest = logits.max(-1, keepdim=True)
    if not any(pick.temperature for pick in picks):
        return likeliest[:, 0]

    def column(values: Sequence[float], dtype: type) -> Tensor:
        return device.upload(np.array(values, dtype)[:, None])

    vocab = logits.shape[1]
    temperature = column([pick.temperature for pick in picks], np.float32)
    weights = ((logits - best) / temperature).exp()
    if most := max(kept := [pick.top_k * (0 < pick.top_k < vocab) for pick in picks]):
        top_k = column(kept, np.int64)
        least = logits.topk(most).values.gather(1, (top_k - 1).clamp(min=0))
        weights.masked_fill_((logits < least) & (top_k > 0), 0)
    if any(pick.top_p < 1 for pick in picks):
        top_p = column([pick.top_p for pick in picks], np.float64)
        falling = weights.sort(descending=True).values
        mass = falling.cumsum(-1, dtype=torch.float64)
        last = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True).clamp(max=vocab - 1)
        weights.masked_fill_((weights < falling.gather(1, last)) & (top_p < 1), 0)
    drawn = _draw(weights, column([_signed(pick.key) for pick in picks], np.int64))
    return torch.where(temperature > 0, drawn, likeliest)[:, 0]


def _penalise(logits: Tensor, picks: Sequence[Pick], device: Device) -> None:
    flat, starts = logits.view(-1), np.arange(len(picks)) * logits.shape[1]

    def places(ids: Sequence[Sequence[int]]) -> Tensor:
        joined = np.concatenate([np.array(some, np.int64) for some in ids])
        return device.upload(joined + starts.repeat(list(map(len, ids))))

    if any(counts := [len(pick.repeated) for pick in picks]):
        at = places([pick.repeated for pick in picks])
        factors = np.array([pick.repetition_penalty for pick in picks], np.float64)
        old, factor = flat[at].double(), device.upload(factors.repeat(counts))
        worse = torch.where(old < 0, old * factor, old / factor)
        flat[at] = worse.clamp(-LARGEST_LOGIT, LARGEST_LOGIT).float()
    if amounts := [amount for pick in picks for amount in pick.lowered.values()]:
        at = places([list(pick.lowered) for pick in picks])
        flat[at] = flat[at] - device.upload(np.array(amounts, np.float32))


def _draw(weights: Tensor, keys: Tensor) -> Tensor:
    weights = functional.pad(weights, (0, -weights.shape[1] % GROUP_TOKENS))
    sums = weights.view(len(weights), -1, GROUP_TOKENS).sum(-1)
    groups, places = (torch.arange(n, device=keys.device) for n in (sums.shape[1], GROUP_TOKENS))
    first = GROUP_TOKENS * (sums / _times(keys, -1 - groups)).argmax(-1, keepdim=True)
    ids = first + places
    return first + (weights.gather(1, ids) / _times(keys, ids)).argmax(-1, keepdim=True)


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _times(keys: Tensor, ids: Tensor) -> Tensor:
    def shifted(bits: Tensor, by: int) -> Tensor:
        return (bits >> by) & ((1 << 64 - by) - 1)  # torch's integers are signed.

    bits = ids * _signed(STRIDE) + keys
    for shift, factor in ROUNDS:
        bits = (bits ^ shifted(bits, shift)) * _signed(factor)
    uniform: Tensor = (shifted(bits, 64 - RANDOM_BITS).float() + 0.5) * 2.0**-RANDOM_BITS
    return -uniform.log()
