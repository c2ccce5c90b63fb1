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
        budget = min(self._max_tokens, -(-self._num_tokens // takers))
        while self._queues and (not taken or self._queues[0][0].length <= budget):
            queue = self._queues.popleft()
            taken.append(queue.popleft())
            budget -= taken[-1].length
            self._num_tokens -= taken[-1].length
            if queue:
                self._queues.append(queue)
        return taken


def into_batches(
    items: Sequence[Work[Owner]], max_batch_size: int, max_padded_tokens: int, run_cost_tokens: int
) -> list[list[Work[Owner]]]:
    """The cheapest padded batches, if each costs `run_cost_tokens` beside its padded tokens."""

    def kind(one: Work[Owner]) -> Hashable:
        return one.kind

    batches = []
    for _, group in groupby(sorted(items, key=lambda one: (one.kind, one.length)), kind):
        alike = list(group)
        # For the first n items: the least cost, and where their last batch then starts.
        best = [(0, 0)]
        for end, longest in enumerate((one.length for one in alike), 1):
            most_items = max(1, min(max_batch_size, max_padded_tokens // longest))
            first = max(0, end - most_items)
            cost, start = min((best[at][0] + (end - at) * longest, at) for at in range(first, end))
            best.append((cost + run_cost_tokens, start))
        end = len(alike)
        while end:
            _, start = best[end]
            batches.append(alike[start:end])
            end = start
    return batches[::-1]
