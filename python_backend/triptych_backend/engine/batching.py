"""Which of an encoder's waiting items run together. Counts tokens, and touches no tensor."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, TypeVar

Owner = TypeVar("Owner")


@dataclass(frozen=True, slots=True)
class Work(Generic[Owner]):
    """Item `index` of its owner. It may share a batch only with items of the same `kind`."""

    owner: Owner
    index: int
    length: int
    kind: int = 0


class Rounds(Generic[Owner]):
    """Takes from the waiting requests in turns, so a large one delays a small one by one round."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._queues: deque[deque[Work[Owner]]] = deque()
        self._num_tokens = 0

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, items: Sequence[Work[Owner]]) -> None:
        self._num_tokens += sum(one.length for one in items)
        # By length, so that what one round takes from a request needs little padding.
        self._queues.append(deque(sorted(items, key=lambda one: (one.kind, one.length))))

    def drop(self, owner: Owner) -> None:
        self._queues = deque(queue for queue in self._queues if queue[0].owner is not owner)
        self._num_tokens = sum(one.length for queue in self._queues for one in queue)

    def take(self, takers: int = 1) -> list[Work[Owner]]:
        """A round: at least one item, and no more than leaves the other takers their share."""
        taken: list[Work[Owner]] = []
        room = min(self._max_tokens, -(-self._num_tokens // takers))
        while self._queues and (not taken or self._queues[0][0].length <= room):
            queue = self._queues.popleft()
            taken.append(queue.popleft())
            room -= taken[-1].length
            self._num_tokens -= taken[-1].length
            if queue:
                self._queues.append(queue)
        return taken


def into_batches(
    items: Sequence[Work[Owner]], max_lines: int, max_cells: int, cells_per_run: int
) -> list[list[Work[Owner]]]:
    """The cheapest padded batches, if each costs `cells_per_run` beside its own cells."""

    def kind(one: Work[Owner]) -> Hashable:
        return one.kind

    batches = []
    for _, group in groupby(sorted(items, key=lambda one: (one.kind, one.length)), kind):
        alike = list(group)
        # For the first n items: the least cost, and where their last batch then starts.
        best = [(0, 0)]
        for end, longest in enumerate((one.length for one in alike), 1):
            first = max(0, end - max(1, min(max_lines, max_cells // longest)))
            cost, start = min((best[at][0] + (end - at) * longest, at) for at in range(first, end))
            best.append((cost + cells_per_run, start))
        end = len(alike)
        while end:
            batches.append(alike[best[end][1] : end])
            end = best[end][1]
    return batches[::-1]
