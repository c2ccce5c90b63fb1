"""One sequence's part in the engine's steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from triptych_backend.arrays import Floats
from triptych_backend.runtime.protocol import Segment, SegmentOutput
from triptych_contract.errors import RequestError

Result = TypeVar("Result", contravariant=True)


class Listener(Protocol[Result]):
    """A job's way out. Called on the engine's thread, so `put` and `fail` must not block."""

    def put(self, result: Result) -> None: ...

    def fail(self, error: RequestError) -> None: ...

    def cancelled(self) -> bool: ...


@dataclass(frozen=True)
class Prompt:
    """The model reads `image_rows` [rows, width], then `ids`.

    With a `start_id` those are an encoder's source, and the decoder begins with that token.
    With `image_at` the rows do not go first, but stand in for as many ids from that one on.
    """

    ids: list[int]
    image_rows: Floats | None = None
    start_id: int | None = None
    image_at: int | None = None

    @property
    def num_image_rows(self) -> int:
        """Of those before the ids."""
        return 0 if self.image_rows is None or self.image_at is not None else len(self.image_rows)

    @property
    def continued(self) -> list[int]:
        """The ids that new tokens follow on from."""
        return self.ids if self.start_id is None else [self.start_id]

    def __len__(self) -> int:
        return self.num_image_rows + len(self.ids)


class Job(ABC, Generic[Result]):
    num_slots = 1
    # Of the prompt's blocks whose outputs it does not need, so that they can come from a cache.
    prefix_keys: Sequence[bytes] = ()
    # Of the last step: the guesses that it added to its row, and how many of them were right.
    guesses: Sequence[int] = ()
    num_accepted = 0

    def __init__(self, prompt: Prompt, max_new_tokens: int, listener: Listener[Result]) -> None:
        self.prompt = prompt
        self.max_new_tokens = max_new_tokens
        self.listener = listener
        self.ids = [*prompt.ids] if prompt.start_id is None else [*prompt.ids, prompt.start_id]

    def guess(self, least_chance: float, most: int) -> None:
        """Called before every `segments`, or never."""

    def segments(self, slots: Sequence[int], start: int, end: int) -> list[Segment]:
        return [self.segment(slots[0], start, end)]

    def segment(self, slot: int, start: int, end: int) -> Segment:
        """These rows. A subclass adds what it wants back from them."""
        skip, rows = self.prompt.num_image_rows, self.prompt.image_rows
        if rows is not None and (at := self.prompt.image_at) is not None:
            first, last = max(start, at), min(end, at + len(rows))
            if first < last:
                ids = self.ids[start:first] + self.ids[last:end]
                return Segment(
                    slot, start, ids, rows[first - at : last - at], image_at=first - start
                )
        if rows is None or start >= skip:
            return Segment(slot, start, self.ids[start - skip : end - skip])
        return Segment(slot, start, self.ids[: max(0, end - skip)], rows[start:end])

    @abstractmethod
    def advance(self, end: int, outputs: Sequence[SegmentOutput]) -> bool:
        """Take the segments' outputs, up to row `end`. True once the last result has been given."""


class HiddenStateJob(Job[Floats]):
    """Gives the prompt's last hidden states, [rows, width], however it was cut into chunks."""

    def __init__(self, prompt: Prompt, listener: Listener[Floats]) -> None:
        super().__init__(prompt, 0, listener)
        self._chunks: list[Floats] = []

    def segment(self, slot: int, start: int, end: int) -> Segment:
        segment = super().segment(slot, start, end)
        segment.keep_hidden = True
        return segment

    def advance(self, end: int, outputs: Sequence[SegmentOutput]) -> bool:
        (output,) = outputs
        assert output.hidden is not None
        self._chunks.append(output.hidden)
        if done := end == len(self.prompt):
            self.listener.put(np.concatenate(self._chunks))
        return done
