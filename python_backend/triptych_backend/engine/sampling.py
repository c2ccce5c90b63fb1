"""A request's sampling state, and log-probabilities."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np

from triptych_backend.arrays import Floats
from triptych_backend.runtime.protocol import GREEDY, Pick


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0


@dataclass(frozen=True)
class TokenScore:
    """A token's log-probability, and the likeliest tokens in its place, best first."""

    token_id: int
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


def log_softmax(logits: Floats) -> Floats:
    logprobs: Floats = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return logprobs


def likeliest(logprobs: Floats, count: int) -> list[int]:
    """Best first, and of equals the lowest id."""
    top = np.argpartition(logprobs, -count)[-count:] if count else np.empty(0, np.int64)
    ids: list[int] = top[np.lexsort((top, -logprobs[top]))].tolist()
    return ids


def score(logits: Floats, token_id: int, num_top: int) -> TokenScore:
    top = likeliest(logprobs := log_softmax(logits), num_top)
    return TokenScore(token_id, float(logprobs[token_id]), top, logprobs[top].tolist())


class Sampler:
    """One request's sampler. Its random numbers are its own, so batching cannot change them."""

    def __init__(self, options: Sampling, prompt_ids: Sequence[int]) -> None:
        self._options = options
        self._random = random.Random(options.seed) if options.temperature else None
        # transformers' rule looks at the prompt and the output; OpenAI's two, at the output alone.
        self._repeated = set(prompt_ids) if options.repetition_penalty != 1 else None
        counted = options.frequency_penalty or options.presence_penalty
        self._counts: Counter[int] | None = Counter() if counted else None
        self._plain = self._random is None and self._repeated is None and self._counts is None

    def next_pick(self, banned: Sequence[int] = ()) -> Pick:
        if self._plain and not banned:
            return GREEDY
        options = self._options
        lowered = {
            token: count * options.frequency_penalty + options.presence_penalty
            for token, count in (self._counts or {}).items()
        }
        return Pick(
            options.temperature,
            options.top_k,
            options.top_p,
            self._random.getrandbits(64) if self._random else 0,
            options.repetition_penalty,
            list(self._repeated or ()),
            lowered | dict.fromkeys(banned, math.inf),
        )

    def fork(self) -> "Sampler":
        """For a search, which draws nothing."""
        other = copy(self)
        other._repeated, other._counts = copy(self._repeated), copy(self._counts)
        return other

    def record(self, token: int) -> None:
        if self._repeated is not None:
            self._repeated.add(token)
        if self._counts is not None:
            self._counts[token] += 1
