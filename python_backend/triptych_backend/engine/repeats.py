"""The rule against repeated n-grams."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class NoRepeat:
    """Bans a token that would complete an n-gram that lies wholly within the last `window` tokens.

    A `window` of 0 is the whole sequence. Histories have a character for each token, because
    strings are searched quickly and a beam's copy costs nothing.
    """

    size: int
    vocab_size: int
    window: int = 0
    allowed: Collection[int] = ()

    def banned(self, history: str, others: Sequence[int] = ()) -> Sequence[int]:
        """With the `others` that are banned already; only those, if no token would be left."""
        recent = history[-self.window :]
        if len(recent) < self.size:
            return others
        lead = recent[len(recent) - self.size + 1 :]
        end = len(recent) - 1  # A match must have a token after it.
        found = set()
        at = recent.find(lead, 0, end)
        while at >= 0:
            found.add(ord(recent[at + len(lead)]))
            at = recent.find(lead, at + 1, end)
        found = found.difference(self.allowed).union(others)
        return list(found) if len(found) < self.vocab_size else others


def as_history(ids: Sequence[int]) -> str:
    return "".join(map(chr, ids))
