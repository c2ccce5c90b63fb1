"""The engine on a tiny exported model, stepped by hand."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import tiny
from support.stepping import Bench
from triptych_backend.runtime.protocol import DeviceLost
from triptych_contract.errors import Cancelled, InternalError, NotFinite


@pytest.mark.parametrize("steps_before", [3, 4])
def test_a_cancelled_request_frees_its_room_within_two_steps(words_repository, steps_before):
    bench = Bench(words_repository)
    stays, *leaving = (bench.generate([1, 2], 100) for _ in range(3))
    for _ in range(steps_before):
        bench.engine.step()
    for recorder in leaving:
        recorder.is_cancelled = True
    bench.engine.step()
    bench.engine.step()

    assert bench.engine.blocks.num_used == 1
    for recorder in leaving:
        assert [type(error) for error in recorder.errors] == [Cancelled]
        assert len(recorder.ids) <= steps_before + 1
    bench.drain()
    assert len(stays.ids) == 100


def test_a_request_cancelled_while_waiting_reads_no_row(words_repository):
    bench = Bench(words_repository, max_batch_sequences=1)
    bench.generate([1], 2)
    waiting = [bench.generate([1] * 30, 2) for _ in range(40)]
    for recorder in waiting:
        recorder.is_cancelled = True
    bench.drain()
    assert bench.engine.counters.computed_tokens == 2
    assert all(len(recorder.errors) == 1 for recorder in waiting)


def test_a_long_prompt_does_not_stall_a_stream_and_pooling_shares_its_steps(words_repository):
    bench = Bench(words_repository, max_mixed_prefill_tokens=16, draft_tokens=0)
    stream = bench.generate([1], 30)
    bench.engine.step()
    pooled = bench.read([7] * 100)
    while not pooled.results:
        bench.engine.step()
    assert len(stream.ids) == bench.engine.counters.steps == 1 + 7
    assert pooled.results[0][0].shape == (100, tiny.WIDTH)


def test_chunking_and_joining_midway_do_not_change_the_tokens(words_repository):
    rows = np.random.default_rng(0).normal(size=(8, tiny.WIDTH)).astype(np.float32)
    cases = [([7], 20), ([3, 9, 4], 9, rows), (list(range(100)), 28), ([5] * 40, 3, rows)]
    roomy, alone = Bench(words_repository), []
    for case in cases:
        alone.append(roomy.generate(*case))
        roomy.drain()
    tight, joined = Bench(words_repository, max_batch_tokens=5, max_batch_sequences=3), []
    for case in cases:
        joined.append(tight.generate(*case))
        tight.engine.step()
    tight.drain()
    assert [one.ids for one in joined] == [one.ids for one in alone]


def test_a_non_finite_result_is_an_error_for_that_request_alone(words_repository):
    bench = Bench(words_repository)
    expected = bench.generate([1, 2], 10)
    bench.drain()
    poisoned = bench.generate([1] * 20, 10, np.full((4, tiny.WIDTH), np.nan, np.float32))
    beside = bench.generate([1, 2], 10)
    bench.drain()
    in_its_slot, longer = bench.generate([1, 2], 10), bench.generate([1] * 30, 10)
    bench.drain()

    assert (poisoned.results, [type(e) for e in poisoned.errors]) == ([], [NotFinite])
    assert beside.ids == in_its_slot.ids == expected.ids
    assert not longer.errors


def test_a_failed_step_ends_its_requests_and_the_engine_goes_on(words_repository, monkeypatch):
    bench = Bench(words_repository)
    with monkeypatch.context() as patch:
        patch.setattr(bench.engine.runner, "forward", lambda segments: 1 / 0)
        failed = bench.generate([1], 5)
        bench.drain()
    later = bench.generate([1], 5)
    bench.drain()
    assert [type(error) for error in failed.errors] == [InternalError]
    assert (len(later.ids), bench.engine.blocks.num_used) == (5, 0)


def test_a_lost_device_ends_every_request(words_repository):
    def lost(_):
        raise DeviceLost("the GPU has failed")

    bench = Bench(words_repository, max_batch_sequences=2)
    recorders = [bench.generate([1], 5) for _ in range(4)]
    bench.engine.step()
    bench.engine.runner.forward = bench.engine.runner.update_cache = lost
    bench.drain()
    assert [[type(error) for error in one.errors] for one in recorders] == [[DeviceLost]] * 4


@pytest.fixture(scope="module")
def crowded(words_repository):
    return Bench(words_repository, max_batch_sequences=4, max_batch_tokens=16, cache_tokens=150)


ARRIVAL = st.tuples(st.just("arrive"), st.integers(1, 40), st.integers(1, 9), st.integers(1, 3))
OTHER = st.tuples(st.sampled_from(["step", "step", "cancel", "fail"]), st.integers(0, 99))


@settings(max_examples=60)
@given(st.lists(ARRIVAL | OTHER, max_size=30))
def test_any_arrivals_cancellations_and_failures_leave_one_right_ending_each(crowded, events):
    def ask(length, count, beams):
        return crowded.generate(list(range(length)), count, num_beams=beams)

    asked, failing = [], mock.patch.object(crowded.engine.runner, "forward", side_effect=OSError)
    for kind, *numbers in events:
        if kind == "arrive":
            asked.append((ask(*numbers), numbers))
        elif kind == "cancel" and asked:
            asked[numbers[0] % len(asked)][0].is_cancelled = True
        else:
            with failing if kind == "fail" else nullcontext():
                crowded.engine.step()
    crowded.drain()
    assert crowded.engine.blocks.num_used == 0
    for answer, numbers in asked:
        assert len(answer.errors) + sum(bool(one.finish_reason) for one in answer.results) == 1
        if not answer.errors:
            alone = ask(*numbers)
            crowded.drain()
            assert answer.ids == alone.ids
