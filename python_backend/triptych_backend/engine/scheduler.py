"""Which sequences hold the cache. It counts tokens and blocks, and touches no tensor.

A sequence is admitted with blocks for the tokens that it has, and takes more as it grows. When none
are left, the youngest is preempted: it loses its blocks, waits, and is computed again. So the
oldest request always gets to its end, and nobody starves.

Requests start in the order of their arrival, and take turns in two ways. One that runs several
sequences gives some up to one that runs none. And while the first in the queue waits for older
requests to end, a later one may pass it, if the whole of its answer fits in what is free. That one
is preempted if it is still there when the older ones have freed enough blocks.
"""

import heapq
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, Generic, TypeVar

from triptych_backend.engine.block_manager import BlockManager
from triptych_backend.engine.sequence import NOT_RUNNING, Request, Sequence
from triptych_backend.runtime.cache_ops import BLOCK_SIZE, blocks_for

# How many requests behind one that does not fit are looked at in a step.
_LOOK_AHEAD = 16
# A new sequence leaves so many blocks free for each running one to grow into, up to a share of the
# cache. Without that, a quarter of all tokens are computed twice when the cache is short.
_HEADROOM_BLOCKS = 8
_MOST_HEADROOM = 0.2

OwnRequest = TypeVar("OwnRequest", bound=Request)
AnySequence = Sequence[Any]


@dataclass
class _Victims:
    """Sequences that could be preempted, in the order in which they would be."""

    sequences: list[AnySequence]
    num_places: int
    blocks: BlockManager

    @cached_property
    def num_blocks(self) -> int:
        return sum(map(self.blocks.least_freed_by, self.sequences))


class Scheduler(Generic[OwnRequest]):
    def __init__(
        self,
        blocks: BlockManager,
        max_sequences: int,
        still_wanted: Callable[[OwnRequest], bool] = lambda _: True,
    ) -> None:
        """`still_wanted` is asked just before a request starts, and removes one that is not."""
        self.blocks = blocks
        self.running: dict[Sequence[OwnRequest], None] = {}
        # The requests that have running sequences, and by arrival those that have waiting ones.
        self.active: dict[OwnRequest, None] = {}
        self.queue: list[OwnRequest] = []
        self.num_preemptions = self.num_reused = 0
        self._max_sequences = max_sequences
        self._still_wanted = still_wanted
        # Lowest first, which keeps a slot runtime's live slots close together.
        self._free_indices = list(range(max_sequences))
        # The running sequences, and the places that are kept for the other beams of a search.
        self._num_claimed = 0
        self._num_arrivals = self._round = 0
        self._being_computed: set[bytes] | None = None

    def add(self, request: OwnRequest, sequences: list[Sequence[OwnRequest]]) -> None:
        longest = max(one.max_length for one in sequences)
        if blocks_for(longest) > self.blocks.num_blocks:
            raise ValueError(f"{longest} tokens can never fit in the cache")
        self._num_arrivals += 1
        request.arrival = self._num_arrivals
        # A wide search is sure of half the batch. With less than its width, its beams take turns.
        request.min_sequences = min(request.width, -(-self._max_sequences // 2))
        for sequence in sequences:
            self._enqueue(sequence)

    def fork(self, parent: AnySequence, child: AnySequence) -> None:
        """The child becomes a copy of its parent, and must be given a further token at once.

        It may be a running sequence that is no longer wanted. Where it does not fit, or
        the parent has been preempted, it waits, and then finds what it can in the prefix cache.
        """
        child.token_ids = list(parent.token_ids)
        child.block_hashes = list(parent.block_hashes)
        child.num_reused = parent.num_reused
        has_place = child.is_running or self._may_grow(child.request)
        if parent.is_running and has_place and self.blocks.can_fork(parent, child):
            if not child.is_running:
                self._place(child)
            self.blocks.fork(parent, child)
        else:
            self._displace(child)
            self._enqueue(child)

    def resume(self, sequence: AnySequence) -> None:
        """For one that had nothing left to compute, and has been given a further token."""
        if not sequence.is_running:
            self._enqueue(sequence)

    def finish(self, sequence: AnySequence) -> None:
        sequence.finished = True
        request = sequence.request
        if sequence.is_running:
            self._displace(sequence)
        elif sequence in request.waiting:
            self._dequeue(sequence)

    def remove(self, request: OwnRequest) -> None:
        for sequence in [*request.waiting, *request.running]:
            self.finish(sequence)

    def schedule(self) -> None:
        """Before each step. Afterwards every running sequence has blocks for all its tokens."""
        self._round += 1
        self._grow()
        if self.queue:
            self._being_computed = None
            for search in [one for one in self.queue if one.width > 1 and one.running]:
                self._turn_beams(search)
            if self._start_requests():
                self._add_sequences()

    def _grow(self) -> None:
        short = [one for one in self.running if len(one.token_ids) > one.writable_end]
        for sequence in sorted(short, key=attrgetter("request.arrival")):
            while sequence.is_running and not self.blocks.extend(sequence, len(sequence.token_ids)):
                youngest = max(self.active, key=attrgetter("arrival"))
                self._preempt(_least_needed_first(youngest)[0])

    def _turn_beams(self, search: OwnRequest) -> None:
        """Beams that have done their part of a round make way for those that have not."""
        idle = [one for one in search.running if not one.num_uncomputed]
        while search.waiting and search.waiting[0].preempted_at != self._round:
            sequence = search.waiting[0]
            prefix, _ = self.blocks.find_prefix(sequence)
            if self._fits(sequence, prefix, headroom=0):
                self._admit(sequence, prefix)
            elif idle:
                self._preempt(idle.pop())
            else:
                return

    def _start_requests(self) -> bool:
        """Those that run nothing. False if one of them did not fit."""
        spare = self._spare_sequences()
        num_blocked = 0
        for request in list(self.queue):
            if request.running:
                continue
            is_first = not num_blocked
            preemptions = self.num_preemptions
            if not self._start(request, spare, is_first):
                num_blocked += 1
            if num_blocked > _LOOK_AHEAD:
                break
            if self.num_preemptions != preemptions:
                spare = self._spare_sequences()
        return not num_blocked

    def _start(self, request: OwnRequest, spare: _Victims, is_first: bool) -> bool:
        """False if it does not fit. It may also be left waiting for its prefix, or removed."""
        sequence = request.waiting[0]
        if sequence.preempted_at == self._round:
            return False  # A step that has not been recorded yet may still concern it.
        if not (is_first or self._has_place(request, spare.num_places)):
            return False
        prefix, next_hash = self.blocks.find_prefix(sequence)
        if self._is_being_computed(next_hash):
            return True
        victims: list[AnySequence] | None = []
        if not self._may_start(sequence, prefix, is_first):
            victims = self._choose_victims(sequence, prefix, spare, is_first)
        if victims is None:
            return False
        if not self._still_wanted(request):
            return True
        for victim in victims:
            if self._may_start(sequence, prefix, is_first):
                break
            if victim.is_running:
                self._preempt(victim)
                prefix, _ = self.blocks.find_prefix(sequence)
        if not self._may_start(sequence, prefix, is_first):
            return False
        self._admit(sequence, prefix)
        return True

    def _may_start(self, sequence: AnySequence, prefix: list[int], is_first: bool) -> bool:
        if _is_wide(sequence.request) and any(map(_is_wide, self.active)):
            return False
        return self._fits(sequence, prefix, self._headroom(sequence, len(self.running), is_first))

    def _choose_victims(
        self, sequence: AnySequence, prefix: list[int], spare: _Victims, is_first: bool
    ) -> list[AnySequence] | None:
        """Whom to preempt for it, in order. None unless that is sure to make it fit."""
        request = sequence.request
        wide = [one for one in self.active if _is_wide(one)] if _is_wide(request) else []

        def suffice(victims: _Victims) -> bool:
            num_left = len(self.running) - len(victims.sequences)
            needed = self.blocks.most_needed(sequence, prefix)
            needed += self._headroom(sequence, num_left, is_first)
            return (
                self._has_place(request, victims.num_places)
                and needed <= self.blocks.num_free + victims.num_blocks
            )

        if spare.sequences and not wide and suffice(spare):
            return spare.sequences
        if not is_first or any(one.arrival < request.arrival for one in wide):
            return None
        # Those that passed it have had their blocks only for as long as it could not use them.
        younger = [one for one in self.active if one.arrival > request.arrival]
        if younger:
            victims = self._all_of(younger)
            if len(younger) == len(self.active) or suffice(victims):
                return victims.sequences
        # With the cache all but full, the youngest is about to be preempted anyway.
        is_brief = blocks_for(sequence.max_length) <= _HEADROOM_BLOCKS and _growth(sequence) <= 1
        if is_brief and len(self.active) > 1 and not wide and self._has_place(request):
            victims = self._all_of([max(self.active, key=attrgetter("arrival"))])
            if victims.num_blocks > 2 * _HEADROOM_BLOCKS and suffice(victims):
                return victims.sequences
        return None

    def _all_of(self, requests: list[OwnRequest]) -> _Victims:
        youngest_first = sorted(requests, key=attrgetter("arrival"), reverse=True)
        sequences = [one for request in youngest_first for one in _least_needed_first(request)]
        return _Victims(sequences, sum(map(self._claim, requests)), self.blocks)

    def _spare_sequences(self) -> _Victims:
        """Those that requests run beyond their shares, taken from whoever has the most left."""
        ranked = [
            (rank, sequence)
            for donor in self.active
            if len(donor.running) > donor.min_sequences
            for rank, sequence in enumerate(_least_needed_first(donor)[::-1][donor.min_sequences :])
        ]
        ranked.sort(key=lambda one: -one[0])
        return _Victims([sequence for _, sequence in ranked], len(ranked), self.blocks)

    def _add_sequences(self) -> None:
        """What capacity is left goes to the requests that run the fewest."""
        wanting = [one for one in self.queue if one.running]
        while wanting and self._free_indices:
            request = min(wanting, key=lambda one: len(one.running))
            sequence = request.waiting[0]
            if sequence.preempted_at != self._round:
                prefix, next_hash = self.blocks.find_prefix(sequence)
                fits = self._fits(sequence, prefix, self._headroom(sequence, len(self.running)))
                if fits and not self._is_being_computed(next_hash):
                    self._admit(sequence, prefix)
            if not (sequence.is_running and request.waiting):
                wanting.remove(request)

    def _headroom(self, sequence: AnySequence, num_running: int, is_first: bool = True) -> int:
        """Blocks that must stay free when it starts. One that passes another needs all its own."""
        growth = _growth(sequence)
        headroom = min(int(_MOST_HEADROOM * self.blocks.num_blocks), _HEADROOM_BLOCKS * num_running)
        if growth <= 1:  # It is gone before the others need its blocks.
            headroom = min(growth, num_running)
        return headroom if is_first else max(headroom, growth * sequence.request.width)

    def _fits(self, sequence: AnySequence, prefix: list[int], headroom: int) -> bool:
        num_needed = self.blocks.num_needed(sequence, prefix) + headroom
        return self._has_place(sequence.request) and num_needed <= self.blocks.num_free

    def _has_place(self, request: Request, num_given_up: int = 0) -> bool:
        claim = max(len(request.running) + 1, request.min_sequences)
        return (
            self._num_claimed - num_given_up - self._claim(request) + claim <= self._max_sequences
        )

    def _may_grow(self, request: Request) -> bool:
        """Past its own share, a request takes no place that an older one is waiting for."""
        within_share = len(request.running) < request.min_sequences
        is_oldest = not self.queue or self.queue[0].arrival >= request.arrival
        return self._has_place(request) and (within_share or is_oldest)

    def _claim(self, request: Request) -> int:
        return max(len(request.running), request.min_sequences) if request.running else 0

    def _is_being_computed(self, block_hash: bytes | None) -> bool:
        """Prompts that come together wait for one of them to compute what they share."""
        if block_hash is None:
            return False
        if self._being_computed is None:
            self._being_computed = {
                one.block_hashes[one.num_published]
                for one in self.running
                if one.num_published < len(one.block_hashes)
            }
        return block_hash in self._being_computed

    def _admit(self, sequence: AnySequence, prefix: list[int]) -> None:
        self._dequeue(sequence)
        self._place(sequence)
        self.blocks.allocate(sequence, prefix)
        if sequence.num_reused is None:
            sequence.num_reused = len(prefix) * BLOCK_SIZE
            self.num_reused += sequence.num_reused
        if self._being_computed is not None:
            self._being_computed.update(sequence.block_hashes[len(prefix) :][:1])

    def _preempt(self, sequence: AnySequence) -> None:
        """One that has nothing left to compute does not wait. Its request may `resume` it."""
        has_work = sequence.num_uncomputed > 0
        self._displace(sequence)
        self.num_preemptions += 1
        sequence.preempted_at = self._round
        if has_work:
            self._enqueue(sequence, first=sequence.request.width == 1)

    def _place(self, sequence: AnySequence) -> None:
        request = sequence.request
        self._num_claimed -= self._claim(request)
        sequence.index = heapq.heappop(self._free_indices)
        self.running[sequence] = request.running[sequence] = self.active[request] = None
        self._num_claimed += self._claim(request)

    def _displace(self, sequence: AnySequence) -> None:
        if not sequence.is_running:
            return
        request = sequence.request
        self.blocks.release(sequence)
        self._num_claimed -= self._claim(request)
        heapq.heappush(self._free_indices, sequence.index)
        sequence.index = NOT_RUNNING
        del self.running[sequence], request.running[sequence]
        self._num_claimed += self._claim(request)
        self._being_computed = None
        if not request.running:
            del self.active[request]

    def _enqueue(self, sequence: AnySequence, first: bool = False) -> None:
        request = sequence.request
        if not request.waiting:
            insort(self.queue, request, key=attrgetter("arrival"))
        if first:
            request.waiting.appendleft(sequence)
        else:
            request.waiting.append(sequence)

    def _dequeue(self, sequence: AnySequence) -> None:
        request = sequence.request
        request.waiting.remove(sequence)
        if not request.waiting:
            self.queue.remove(request)


def _growth(sequence: AnySequence) -> int:
    """How many more blocks it could come to need."""
    return blocks_for(sequence.max_length) - blocks_for(len(sequence.token_ids))


def _least_needed_first(request: Request) -> list[AnySequence]:
    """Its running sequences: the beams that have done their part, and then youngest first."""
    youngest_first = list(reversed(request.running))
    if request.width == 1:
        return youngest_first
    return sorted(youngest_first, key=lambda one: one.num_uncomputed > 0)


def _is_wide(request: Request) -> bool:
    """A search that wants more than half the batch. Only one runs at a time."""
    return request.width > request.min_sequences
