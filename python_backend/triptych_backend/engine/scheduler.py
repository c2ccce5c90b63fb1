"""Who runs in the next step. Counts tokens and cache room, and touches no tensor.

Every admitted sequence is some rows behind: the rest of its prompt, or the one token it sampled
last. A step closes part of each gap. Room for a sequence's longest outcome is reserved when it is
admitted, so it can always finish and nothing is ever preempted.
"""

import heapq
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from triptych_contract.settings import Settings

Owner = TypeVar("Owner")


@dataclass(eq=False)
class Entry(Generic[Owner]):
    """A beam search is one entry with a slot for each beam, which all advance together."""

    owner: Owner
    num_prompt: int
    num_reserved: int
    num_slots: int = 1
    num_cached: int = 0
    slots: list[int] = field(default_factory=list)

    @property
    def num_prompt_left(self) -> int:
        return max(0, self.num_prompt - self.num_cached)


class Scheduler(Generic[Owner]):
    def __init__(self, settings: Settings, whole_prompts: bool = False) -> None:
        """`whole_prompts` is for an encoder, which cannot read one in chunks."""
        self.settings = settings
        self._whole_prompts = whole_prompts
        self.waiting: deque[Entry[Owner]] = deque()
        self.running: list[Entry[Owner]] = []
        self.num_reserved = 0
        # Lowest first, which keeps the live slots close together.
        self._free_slots = list(range(settings.max_batch_sequences))

    def add(self, entry: Entry[Owner]) -> None:
        if entry.num_reserved > self.settings.cache_tokens:
            raise ValueError(f"{entry.num_reserved} tokens can never fit in the cache")
        if entry.num_slots > self.settings.max_batch_sequences:
            raise ValueError(f"{entry.num_slots} sequences can never fit in a step")
        self.waiting.append(entry)

    def admit(self) -> Entry[Owner] | None:
        """Start the longest-waiting sequence if it has room. None overtakes it, so none starves."""
        if not self.waiting or len(self._free_slots) < self.waiting[0].num_slots:
            return None
        if self.num_reserved + self.waiting[0].num_reserved > self.settings.cache_tokens:
            return None
        entry = self.waiting.popleft()
        entry.slots = [heapq.heappop(self._free_slots) for _ in range(entry.num_slots)]
        self.num_reserved += entry.num_reserved
        self.running.append(entry)
        return entry

    def plan(self, held_back: Container[Entry[Owner]] = ()) -> dict[Entry[Owner], int]:
        """How many rows each sequence gets in the next step."""
        rows = {entry: 1 for entry in self.running if not entry.num_prompt_left}
        prompts = [
            entry for entry in self.running if entry.num_prompt_left and entry not in held_back
        ]
        if not prompts:
            return rows
        budget = self.settings.max_batch_tokens
        if rows:
            budget = min(budget, self.settings.max_mixed_prefill_tokens)
        if self._whole_prompts:
            for entry in prompts:
                if entry is prompts[0] or entry.num_prompt <= budget:
                    rows[entry] = entry.num_prompt
                    budget -= entry.num_prompt
            return rows
        # The oldest prompt is sure of half. The rest goes to those that are closest to done.
        oldest = prompts[0]
        rows[oldest] = min(oldest.num_prompt_left, (budget + 1) // 2)
        budget -= rows[oldest]
        for entry in sorted(prompts, key=lambda one: one.num_prompt_left):
            if more := min(budget, entry.num_prompt_left - rows.get(entry, 0)):
                rows[entry] = rows.get(entry, 0) + more
                budget -= more
        return rows

    def remove(self, entry: Entry[Owner]) -> None:
        if not entry.slots:
            self.waiting.remove(entry)
            return
        self.running.remove(entry)
        for slot in entry.slots:
            heapq.heappush(self._free_slots, slot)
        self.num_reserved -= entry.num_reserved
