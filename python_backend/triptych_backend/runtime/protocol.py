"""What the engine and the stages need from a runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from triptych_backend.arrays import Floats


@dataclass(frozen=True)
class Segment:
    """The next rows of one sequence, whose first `start` rows are cached in `slot`.

    embeds [rows, width]. Logits are computed for the last `num_logits` rows only.
    """

    slot: int
    start: int
    embeds: Floats
    num_logits: int


@dataclass(frozen=True)
class SegmentOutput:
    """hidden [rows, width], logits [num_logits, vocab]."""

    hidden: Floats
    logits: Floats


class Decoder(Protocol):
    def embed(self, ids: Sequence[int]) -> Floats:
        """ids [n] -> [n, width]."""

    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        """Advance these sequences, each in a slot of its own. Outputs keep their order."""

    def release(self, slot: int) -> None:
        """The slot's sequence has ended."""


class Graph(Protocol):
    def __call__(self, batch: Floats) -> Floats:
        """Run a graph of one input and one output."""
