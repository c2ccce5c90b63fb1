"""Pooling one item's hidden states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from triptych_backend.arrays import Floats


def _weighted_mean(states: Floats, first: int) -> Floats:
    weights = np.arange(first + 1, first + 1 + len(states), dtype=np.float32)
    row: Floats = weights @ states / weights.sum()
    return row


# Each takes the states that count, and the position of the first of them.
_METHODS: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda states, _: states[0],
    "last": lambda states, _: states[-1],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.sum(0) / np.float32(len(states)),
    "mean_sqrt_len": lambda states, _: states.sum(0) / np.float32(len(states) ** 0.5),
    "weighted_mean": _weighted_mean,
}


@dataclass(frozen=True)
class Pooling:
    """`skip` leaves a prompt's tokens out of a pooled vector."""

    method: str
    skip: int = 0
    step_tag_id: int | None = None

    @property
    def per_token(self) -> bool:
        return self.method in ("all", "step")

    def kept(self, ids: Sequence[int], num_tokens: int) -> Sequence[int]:
        """Which tokens a per-token method keeps. An image's come first, and have no `ids`."""
        if self.step_tag_id is None:
            return range(num_tokens)
        first = num_tokens - len(ids)
        return [position for position, token in enumerate(ids, first) if token == self.step_tag_id]

    def __call__(self, states: Floats, ids: Sequence[int]) -> Floats:
        """[tokens, width] -> [rows, width], or a multiple of the width for joined methods."""
        if self.per_token:
            return states.take(self.kept(ids, len(states)), axis=0)
        first = min(self.skip, len(states) - 1)
        counted = states[first:]
        return np.concatenate([_METHODS[m](counted, first) for m in self.method.split("+")])[None]
