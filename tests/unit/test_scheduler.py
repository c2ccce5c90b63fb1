import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych_backend.engine.scheduler import Entry, Scheduler
from triptych_contract import grid_shapes
from triptych_contract.settings import Settings

limits = st.builds(
    Settings,
    max_batch_sequences=st.integers(1, 6),
    max_batch_tokens=st.integers(1, 24),
    max_mixed_prefill_tokens=st.integers(1, 24),
    cache_tokens=st.integers(60, 200),
)
# Prompt length, new tokens, step of arrival, step of cancellation, beams.
requests = st.lists(
    st.tuples(
        st.integers(1, 40),
        st.integers(0, 20),
        st.integers(0, 30),
        st.integers(0, 300),
        st.integers(1, 6),
    ),
    max_size=14,
)


@given(limits, requests, st.booleans())
def test_limits_hold_everything_finishes_and_an_idle_scheduler_holds_nothing(
    settings, requests, whole
):
    scheduler = Scheduler(settings, whole)
    entries = [
        Entry(times, prompt, prompt + new, min(beams, settings.max_batch_sequences))
        for prompt, new, *times, beams in requests
    ]
    arrived, admitted = [], []
    for step in range(31 + sum(entry.num_reserved for entry in entries)):
        for entry in entries:
            if entry.owner[0] == step:
                scheduler.add(entry)
                arrived.append(entry)
            if entry.owner[1] == step and entry in [*scheduler.running, *scheduler.waiting]:
                scheduler.remove(entry)
        while entry := scheduler.admit():
            admitted.append(entry)
        plan, running = scheduler.plan(), scheduler.running

        assert (
            scheduler.num_reserved == sum(e.num_reserved for e in running) <= settings.cache_tokens
        )
        slots = {slot for e in running for slot in e.slots}
        assert len(slots) == sum(e.num_slots for e in running) <= settings.max_batch_sequences
        assert bool(plan) == bool(running or scheduler.waiting)
        decoding = [e for e in running if not e.num_prompt_left]
        assert all(plan[e] == 1 for e in decoding)
        prefill = {e: rows for e, rows in plan.items() if e.num_prompt_left}
        assert all(0 < rows <= e.num_prompt_left for e, rows in prefill.items())
        budget = settings.max_batch_tokens
        budget = min(budget, settings.max_mixed_prefill_tokens) if decoding else budget
        left = [e.num_prompt_left for e in running if e.num_prompt_left]
        if whole:
            assert all(rows == e.num_prompt for e, rows in prefill.items())
            assert sum(left[:1]) <= sum(prefill.values()) <= max(budget, *left[:1], 0)
        else:
            assert sum(prefill.values()) == min(budget, sum(left))

        for entry, rows in plan.items():
            entry.num_cached += rows
            if entry.num_cached == entry.num_reserved:
                scheduler.remove(entry)

    assert admitted == [entry for entry in arrived if entry in admitted]
    assert (scheduler.running, list(scheduler.waiting), scheduler.num_reserved) == ([], [], 0)


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = Scheduler(Settings(max_batch_tokens=64))
    long, short = Entry("long", 1000, 1001), Entry("short", 10, 20)
    for entry in (long, short):
        scheduler.add(entry)
        scheduler.admit()
    assert scheduler.plan() == {long: 54, short: 10}


def test_a_sequence_that_could_never_fit_is_not_queued():
    with pytest.raises(ValueError, match="never fit"):
        Scheduler(Settings(cache_tokens=10)).add(Entry(None, 5, 11))


@given(st.lists(st.integers(1, 90), max_size=60))
def test_grids_hold_each_item_once_and_fit_their_profile(lengths):
    groups = grid_shapes.into_grids(lengths)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for group in groups:
        columns = max(lengths[index] for index in group)
        largest = grid_shapes.profiles(90, 0)[grid_shapes.profile_for(columns)][-1]
        assert max(len(group) - largest["lines"], columns - largest["columns"]) <= 0
