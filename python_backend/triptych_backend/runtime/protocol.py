"""What the engine and the stages need from a runtime."""

import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import numpy.typing as npt

from triptych_backend.arrays import Floats, Tensors
from triptych_contract.errors import InternalError

BLOCK_ROWS = 16  # Of a kept prefix.

device_lost = threading.Event()


class DeviceLost(InternalError):
    """Every later call in this process would fail too, so the stage must be started again."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        device_lost.set()


@dataclass(frozen=True)
class Pick:
    """How to choose one token. The runtime does it, so that logits can stay on its device.

    In order: the logits of `repeated` are worsened by the factor `repetition_penalty`, `lowered` is
    subtracted, and a token is drawn. `key` is the 64 random bits that the draw depends on.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    key: int = 0
    repetition_penalty: float = 1.0
    repeated: Sequence[int] = ()
    lowered: Mapping[int, float] = field(default_factory=dict)


GREEDY = Pick()


@dataclass(slots=True)
class Segment:
    """The next rows of one sequence, whose first `start` rows are cached in `slot`.

    The rows are `ids`, with `image_rows` [n, width] put in after the first `image_at`. The rest
    says what to give back: the logits of the last `num_logits` rows, every row's hidden state, and
    the token after the last row.

    `continues` promises that the slot's next segment, if it has one, is that token alone.

    A segment may start before the end of the slot's last one, whose later rows are then forgotten.

    With `fork`, (another slot, a row), the cached rows from that one on are first copied from the
    other slot, which must not itself be forked into in this step.

    For an encoder and decoder, the segment that starts at 0 is the whole source, and has no logits.
    """

    slot: int
    start: int
    ids: Sequence[int]
    image_rows: Floats | None = None
    num_logits: int = 0
    keep_hidden: bool = False
    pick: Pick | None = None
    continues: bool = False
    fork: tuple[int, int] | None = None
    image_at: int = 0

    def __len__(self) -> int:
        return len(self.ids) if self.image_rows is None else len(self.image_rows) + len(self.ids)


@dataclass(slots=True)
class SegmentOutput:
    """hidden [rows, width], logits [num_logits, vocab]. None where it was not asked for."""

    finite: bool
    token: int | None = None
    hidden: Floats | None = None
    logits: Floats | None = None


@dataclass(frozen=True)
class Traits:
    """A decoder has room to keep `num_blocks` of prefixes, which pays from `least_reused` rows on.

    `draft_tokens` is how many to guess ahead by default. `weight_bytes` is a rank's, if known.
    """

    num_blocks: int
    least_reused: int = 0
    draft_tokens: int = 0
    weight_bytes: int = 0


class Decoder(Protocol):
    traits: Traits

    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        """Advance these sequences, each in a slot of its own. Outputs keep their order."""

    def release(self, slot: int) -> None:
        """The slot's sequence has ended."""

    def keep(self, slot: int, start: int, blocks: Sequence[int]) -> None:
        """Copy the slot's cached rows, from `start` on, into these blocks."""

    def restore(self, slot: int, start: int, blocks: Sequence[int]) -> None:
        """The reverse: as if the slot had read those rows itself."""


class Graph(Protocol):
    def __call__(self, batch: Floats) -> Floats:
        """Run a graph of one input and one output, or several in a row."""


class GridGraph(Protocol):
    def __call__(self, inputs: Tensors) -> list[Floats]:
        """Run a graph on a batch that `grid_shapes` allows. The first input is [lines, ...]."""


# Each of the encoder's inputs, [lines, columns], padded on the right.
TokenBatch = dict[str, npt.NDArray[np.int64]]


class Encoder(Protocol):
    @property
    def lanes(self) -> int:
        """How many batches it should be given at once, from as many threads."""

    @property
    def cells_per_run(self) -> int:
        """What one more run costs, in padding that would take as long."""

    def __call__(
        self, batch: TokenBatch, outputs: Collection[str], alone: bool = True
    ) -> dict[str, Floats]:
        """`hidden` is [lines, columns, width]. `logits` has a row for each line, or cell.

        `alone` says that no other lane has work.
        """
