"""The engine on a tiny exported model, stepped by hand."""

import numpy as np
import pytest

from support import tiny
from support.stepping import Bench, Recorder
from triptych_backend.engine.job import HiddenStateJob, Prompt
from triptych_backend.runtime.protocol import DeviceLost
from triptych_contract.errors import Cancelled, InternalError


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

    assert bench.engine.scheduler.num_reserved == 102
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
    assert bench.engine.num_rows == 2
    assert all(len(recorder.errors) == 1 for recorder in waiting)


def test_a_long_prompt_does_not_stall_a_stream_and_pooling_shares_its_steps(words_repository):
    bench, pooled = Bench(words_repository, max_mixed_prefill_tokens=16), Recorder()
    stream = bench.generate([1], 30)
    bench.engine.step()
    bench.engine.add(HiddenStateJob(Prompt([7] * 100), pooled))
    while not pooled.results:
        bench.engine.step()
    assert len(stream.ids) == bench.engine.num_steps == 1 + 7
    assert pooled.results[0].shape == (100, tiny.WIDTH)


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

    assert (poisoned.results, [type(e) for e in poisoned.errors]) == ([], [InternalError])
    assert beside.ids == in_its_slot.ids == expected.ids
    assert not longer.errors


def test_a_failed_step_ends_its_requests_and_the_engine_goes_on(words_repository, monkeypatch):
    bench = Bench(words_repository)
    with monkeypatch.context() as patch:
        patch.setattr(bench.engine.decoder, "run", lambda segments: 1 / 0)
        failed = bench.generate([1], 5)
        bench.drain()
    later = bench.generate([1], 5)
    bench.drain()
    assert [type(error) for error in failed.errors] == [InternalError]
    assert (len(later.ids), bench.engine.scheduler.num_reserved) == (5, 0)


def test_a_lost_device_ends_every_request(words_repository):
    def lost(_):
        raise DeviceLost("the GPU has failed")

    bench = Bench(words_repository, max_batch_sequences=2)
    recorders = [bench.generate([1], 5) for _ in range(4)]
    bench.engine.step()
    bench.engine.decoder.run = bench.engine.decoder.release = lost
    bench.drain()
    assert [[type(error) for error in one.errors] for one in recorders] == [[DeviceLost]] * 4
