"""Proposing a sequence's next tokens, so that one step can check several.

A draft token is kept only if it is the token that the request would have drawn anyway.
"""

from collections.abc import Sequence
from typing import Protocol

# What followed the last n tokens before follows them again with a chance of about n / (n + doubt).
_GREEDY_DOUBT = 1.5
_SAMPLED_DOUBT = 4.0
_LONGEST_MATCH = 32
# Reading the weights takes about as long as the arithmetic of this many tokens.
_TOKENS_PER_READ = 8


def least_chance(num_tokens: int) -> float:
    """In a step of this many tokens, a draft that is less likely costs more time than it saves."""
    return num_tokens / (num_tokens + _TOKENS_PER_READ)


class Proposer(Protocol):
    """One sequence's."""

    def propose(self, token_ids: Sequence[int], least: float, most: int) -> list[int]:
        """Up to `most` tokens with a chance of at least `least`. `token_ids` only ever grows."""


class PromptLookup:
    """Continues the latest of the longest earlier matches of the sequence's last tokens."""

    def __init__(self, text_start: int, sampled: bool) -> None:
        self._text_start = text_start
        self._doubt = _SAMPLED_DOUBT if sampled else _GREEDY_DOUBT
        self._seen = ""  # A character for each token, which makes the search a native one.

    def propose(self, token_ids: Sequence[int], least: float, most: int) -> list[int]:
        self._seen += "".join(map(chr, token_ids[self._text_start + len(self._seen) :]))
        seen = self._seen
        matched, follows = 0, len(seen)
        # Each longer match is also a shorter one, so it ends at the latest of those or before.
        while matched < min(_LONGEST_MATCH, len(seen) - 1):
            at = seen.rfind(seen[-matched - 1 :], 0, min(follows, len(seen) - 1))
            if at < 0:
                break
            matched += 1
            follows = at + matched
        drafts: list[int] = []
        chance = 1.0
        while matched and len(drafts) < most:
            chance *= matched / (matched + self._doubt)
            if chance < least:
                break
            drafts.append(ord(seen[follows + len(drafts) % (len(seen) - follows)]))
            matched += 1
        return drafts
