"""One choice's pieces in OpenAI's two shapes."""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from triptych.results import Generation

# JSON has no infinity. This is what OpenAI sends for a token that is out of the question.
_LEAST_LOGPROB = -9999.0


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _LEAST_LOGPROB


def _scored(
    piece: Generation, prefix: str = ""
) -> Iterable[tuple[str, float, list[tuple[str, float]]]]:
    """Each token that has a log-probability: its text, that, and its alternatives."""
    logprobs, texts = (getattr(piece, f"{prefix}token_{n}") or [] for n in ("logprobs", "texts"))
    tops = [getattr(piece, f"{prefix}top_token_{n}") for n in ("texts", "logprobs")]
    for at, text in enumerate(texts[len(texts) - len(logprobs) :]):
        others = zip(tops[0][at], map(_finite, tops[1][at]), strict=True) if tops[0] else ()
        yield text, _finite(logprobs[at]), list(others)


class TextChoice:
    def __init__(self, index: int, prompt: object, echo: bool, logprobs: bool) -> None:
        self._index = index
        self._prompt = prompt
        self._echo = echo
        self._logprobs = logprobs
        self._offset = 0 if echo or not isinstance(prompt, str) else len(prompt)

    def __call__(self, piece: Generation) -> dict[str, Any]:
        text, (echo, self._echo) = piece.text, (self._echo, False)
        if echo:
            text = (
                self._prompt if isinstance(self._prompt, str) else piece.prompt_text or ""
            ) + text
        return {
            "index": self._index,
            "text": text,
            "logprobs": self._scores(piece, echo) if self._logprobs else None,
            "finish_reason": piece.finish_reason or None,
        }

    def _scores(self, piece: Generation, echo: bool) -> dict[str, Any]:
        # Nothing comes before the prompt's first token, so it has no log-probability.
        first = (piece.prompt_token_texts or [])[:1] if echo else []
        scored = [*(_scored(piece, "prompt_") if echo else ()), *_scored(piece)]
        tokens = first + [text for text, _, _ in scored]
        *offsets, self._offset = accumulate(map(len, tokens), initial=self._offset)
        nothing: list[Any] = [None] * len(first)
        # Several tokens can read the same. The likeliest of them keeps the key.
        tops = [
            dict(sorted({text: own, **dict(reversed(others))}.items(), key=lambda one: -one[1]))
            for text, own, others in scored
        ]
        return {
            "tokens": tokens,
            "token_logprobs": nothing + [own for _, own, _ in scored],
            "top_logprobs": nothing + tops,
            "text_offset": offsets,
        }


class ChatChoice:
    def __init__(self, index: int, stream: bool, logprobs: bool) -> None:
        self._index = index
        self._key = "delta" if stream else "message"
        self._logprobs = logprobs
        self._role = {"role": "assistant"}

    def __call__(self, piece: Generation) -> dict[str, Any]:
        role, self._role = self._role, {}
        scores = [
            _token(text, own) | {"top_logprobs": [_token(*one) for one in others]}
            for text, own, others in _scored(piece)
        ]
        return {
            "index": self._index,
            self._key: {**role, "content": piece.text},
            "logprobs": {"content": scores} if self._logprobs else None,
            "finish_reason": piece.finish_reason or None,
        }


def _token(text: str, logprob: float) -> dict[str, Any]:
    whole = "\ufffd" not in text  # Or it is part of a character.
    return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if whole else None}
