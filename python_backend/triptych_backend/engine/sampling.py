"""From logits to the next token, and to log-probabilities."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from triptych_backend.arrays import Floats

_LARGEST = 1e30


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


def score(logits: Floats, token_id: int, num_top: int) -> TokenScore:
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    top = np.argpartition(logprobs, -num_top)[-num_top:] if num_top else np.empty(0, np.int64)
    top = top[np.lexsort((top, -logprobs[top]))]
    return TokenScore(token_id, float(logprobs[token_id]), top.tolist(), logprobs[top].tolist())


class Sampler:
    """One request's sampler. Its random numbers are its own, so batching cannot change them."""

    def __init__(self, options: Sampling, prompt_ids: Sequence[int]) -> None:
        self._options = options
        self._random = np.random.default_rng(options.seed) if options.temperature else None
        self._seen = set(prompt_ids)
        self._generated: Counter[int] = Counter()

    def pick(self, logits: Floats, banned: Sequence[int] = ()) -> int:
        logits = self._penalised(logits, banned)
        token = self._draw(logits, self._random) if self._random else int(logits.argmax())
        self._seen.add(token)
        self._generated[token] += 1
        return token

    def _penalised(self, logits: Floats, banned: Sequence[int]) -> Floats:
        options = self._options
        counted = options.frequency_penalty or options.presence_penalty
        if not (banned or counted or options.repetition_penalty != 1):
            return logits
        logits = logits.copy()
        if options.repetition_penalty != 1:
            # transformers' rule, over the prompt and the output.
            ids, factor = list(self._seen), options.repetition_penalty
            old = logits[ids].astype(np.float64)
            logits[ids] = np.where(old < 0, old * factor, old / factor).clip(-_LARGEST, _LARGEST)
        if counted:
            # OpenAI's rule, over the output alone.
            counts = np.array(list(self._generated.values()), np.float32)
            penalty = counts * options.frequency_penalty + options.presence_penalty
            logits[list(self._generated)] -= penalty
        logits[list(banned)] = -np.inf
        return logits

    def _draw(self, logits: Floats, random: np.random.Generator) -> int:
        options = self._options
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()) / np.float32(options.temperature))
        if 0 < options.top_k < len(logits):
            weights[logits < np.partition(logits, -options.top_k)[-options.top_k]] = 0
        if options.top_p < 1:
            falling = np.sort(weights[weights > 0])[::-1]
            mass = falling.cumsum(dtype=np.float64)
            weights[weights < falling[np.searchsorted(mass, options.top_p * mass[-1])]] = 0
        # An exponential race, with a draw for every token. Walking the cumulative distribution
        # would be cheaper, but the last-bit differences between batch shapes move its boundaries
        # across whole rare tokens; here they matter only in a dead heat.
        times = random.standard_exponential(len(weights), np.float32)
        return int((weights / np.maximum(times, np.float32(1e-30))).argmax())
