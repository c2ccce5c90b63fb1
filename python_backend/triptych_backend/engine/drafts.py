"""Guessing a sequence's next tokens from its own earlier ones, so that one step can check several.

A guess is kept only if it is the token that the request would have chosen anyway.
"""

from collections.abc import Sequence

# What followed the last n tokens before follows them again with a chance of about n / (n + doubt).
_GREEDY_DOUBT = 1.5
_SAMPLED_DOUBT = 4.0
_LONGEST_MATCH = 32
# Reading the weights takes about as long as the arithmetic of this many rows.
_ROWS_PER_READ = 8


def least_chance(rows: int) -> float:
    """In a step of this many rows, a guess that is less likely costs more time than it saves."""
    return rows / (rows + _ROWS_PER_READ)


class Drafter:
    def __init__(self, sampled: bool) -> None:
        self._doubt = _SAMPLED_DOUBT if sampled else _GREEDY_DOUBT
        self._seen = ""  # A character for each token, which makes the search a native one.

    def guess(self, ids: Sequence[int], least: float, most: int) -> list[int]:
        """`ids` is the sequence so far, which only ever grows."""
        seen = self._seen = self._seen + "".join(map(chr, ids[len(self._seen) :]))
        matched, follows = 0, len(seen)
        # Each longer match is also a shorter one, so it ends at the latest of those or before.
        while matched < min(_LONGEST_MATCH, len(seen) - 1):
            if (at := seen.rfind(seen[-matched - 1 :], 0, min(follows, len(seen) - 1))) < 0:
                break
            matched += 1
            follows = at + matched
        guesses: list[int] = []
        chance = 1.0
        while matched and len(guesses) < most:
            if (chance := chance * matched / (matched + self._doubt)) < least:
                break
            guesses.append(ids[follows + len(guesses) % (len(ids) - follows)])
            matched += 1
        return guesses
