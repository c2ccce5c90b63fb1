"""The scheduler and the block managers, under a model that notices any wrong block."""

from collections import Counter
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.stand_in import VOCAB, stand_in
from triptych_backend.engine.chunks import plan_chunks
from triptych_backend.engine.prompt import Prompt
from triptych_backend.engine.repeats import NoRepeat
from triptych_backend.engine.sampling import Sampling
from triptych_backend.engine.sequence import Request, Sequence
from triptych_backend.runtime.cache_ops import BLOCK_SIZE, CopyBlock, blocks_for
from triptych_contract import grid_shapes
from triptych_contract.settings import Settings

BOTH_CACHES = pytest.mark.parametrize("paged", [True, False], ids=["paged", "slots"])
IMAGES = [np.full((9, 1), 50 + n, np.float32) for n in range(2)]
KINDS = {
    "greedy": {},
    "sampled": {"sampling": Sampling(1.0, seed=3, frequency_penalty=0.2)},
    "banned": {"no_repeat": NoRepeat(3, VOCAB), "eos_ids": [2], "min_tokens": 5},
    "samples": {"sampling": Sampling(1.0, seed=3), "num_samples": 5, "eos_ids": [1]},
    "beams": {"num_beams": 4, "eos_ids": [1]},
    "scored": {"prompt_logprobs": True, "logprobs": True},
    "scored beams": {"prompt_logprobs": True, "num_beams": 2},
    "pooled": None,
}
ENGINES = st.fixed_dictionaries(
    {
        "num_blocks": st.integers(7, 20),
        "paged": st.booleans(),
        "cached": st.sampled_from([None, 0, 2, 5]),
        "least": st.sampled_from([0, 0, 32]),
        "runs_ahead": st.booleans(),
        "draft_tokens": st.sampled_from([0, 0, 3]),
        "max_batch_sequences": st.integers(1, 8),
        "max_batch_tokens": st.integers(4, 60),
        "max_mixed_prefill_tokens": st.integers(4, 30),
    }
)
# Prompts are made of a few runs, so that many begin alike.
ARRIVALS = st.tuples(
    st.just("arrive"),
    st.sampled_from(list(KINDS)),
    st.lists(st.integers(0, 1), min_size=1, max_size=6),
    st.integers(1, 40),
    st.lists(st.integers(0, 1), max_size=2),
)
OTHERS = st.tuples(
    st.sampled_from(["step"] * 8 + ["cancel", "forward", "update_cache"]), st.integers(1, 12)
)


def ask(bench, kind, runs, count, pictures):
    ids = [token for token in runs for _ in range(11)]
    images = [(1 + 11 * at, IMAGES[n]) for at, n in enumerate(pictures[: len(runs)])]
    if kind == "pooled":
        return bench.read(ids, [*ids, 3], images=images)
    return bench.generate(ids, count, images=images, **KINDS[kind])


def outcome(kind, recorder):
    if kind == "pooled":
        return [[one.tolist() for one in result] for result in recorder.results]
    samples = [recorder.sample(n) for n in range(KINDS[kind].get("num_samples", 1))]
    return [(one.token_ids, one.finish_reason, one.scores, one.prompt_scores) for one in samples]


def check_blocks(bench):
    engine, blocks = bench.engine, bench.engine.blocks
    held = Counter(block for one in engine.scheduler.running for block in one.blocks)
    assert held == blocks._references
    assert blocks.num_used == (len(held) if engine.runner.info.paged else held.total())
    assert blocks.num_used <= blocks.num_blocks
    every = sorted([*held, *blocks._cached, *blocks._blank])
    assert every == list(range(len(every)))
    assert len(every) >= blocks.num_blocks
    assert len(blocks._cached) <= engine.runner.info.max_cached_blocks
    assert len({one.index for one in engine.scheduler.running}) == len(engine.scheduler.running)


def watch_writes(bench):
    """Fails the test, where an assertion inside a step would only fail its requests."""
    runner, faults = bench.engine.runner, []
    forward = runner.forward

    def checked(batch):
        written = set((batch.cache_slots() // BLOCK_SIZE).tolist())
        faults.extend(block for block in written if bench.engine.blocks._references[block] != 1)
        forward(batch)

    runner.forward = checked
    return faults


@settings(max_examples=250)
@given(ENGINES, st.lists(ARRIVALS | OTHERS, min_size=4, max_size=24))
def test_no_block_is_lost_or_written_while_shared_and_each_answer_is_as_if_alone(engine, events):
    bench, asked, disturbed = stand_in(**engine), [], False
    written_while_shared = watch_writes(bench)
    for event, *details in events:
        if event == "arrive":
            asked.append((ask(bench, *details), details))
        elif event == "cancel" and asked:
            asked[details[0] % len(asked)][0].is_cancelled = True
        elif event != "cancel":
            disturbed |= event != "step"
            failing = mock.patch.object(bench.engine.runner, event, side_effect=OSError)
            for _ in range(details[0] if event == "step" else 1):
                with nullcontext() if event == "step" else failing:
                    bench.engine.step()
                check_blocks(bench)
    for _ in range(4000):
        if not bench.engine.busy:
            break
        bench.engine.step()
        check_blocks(bench)

    assert (bench.engine.busy, bench.engine.blocks.num_used, written_while_shared) == (False, 0, [])
    for recorder, details in asked:
        if recorder.errors:
            assert len(recorder.errors) == 1
            assert recorder.is_cancelled or (disturbed and "OSError" in str(recorder.errors[0]))
            continue
        alone = stand_in(cached=0)
        expected = ask(alone, *details)
        alone.drain()
        assert outcome(details[0], recorder) == outcome(details[0], expected)


def steps_until(bench, done, most=5000):
    for count in range(most):
        if done():
            return count
        bench.engine.step()
    raise AssertionError("it never happened")


@BOTH_CACHES
@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(
    "ahead",
    [
        [{"num_samples": 256, "sampling": Sampling(1.0)}],
        [{"num_samples": 256, "sampling": Sampling(1.0)}] * 2,
        [{"num_beams": 32}],
        [{"num_beams": 32}] * 2,
        [{}] * 3,
    ],
    ids=["n 256", "n 256 twice", "32 beams", "32 beams twice", "three long ones"],
)
def test_one_token_is_answered_within_ten_steps_behind(ahead, paged, runs_ahead):
    bench = stand_in(num_blocks=1024, paged=paged, runs_ahead=runs_ahead)
    for options in ahead:
        bench.generate([1, 2, 3], 400 if options else 8000, **options)
    for pause in (0, 3, 40):
        for _ in range(pause):
            bench.engine.step()
        short = bench.generate([4, 5], 1)
        assert steps_until(bench, lambda short=short: short.results) <= 10


@BOTH_CACHES
def test_a_short_request_passes_one_that_was_preempted(paged):
    bench = stand_in(num_blocks=64, paged=paged)
    for n in range(3):
        bench.generate([n], 1000)
    steps_until(bench, lambda: bench.engine.scheduler.num_preemptions)
    short = bench.generate([4, 5], 1)
    assert steps_until(bench, lambda: short.results) <= 2


@BOTH_CACHES
@pytest.mark.parametrize(
    "large", [{}, {"num_beams": 8}, {"num_samples": 20, "sampling": Sampling(1.0)}]
)
def test_a_large_request_does_not_starve_in_an_endless_stream_of_small_ones(paged, large):
    bench = stand_in(num_blocks=24, paged=paged, max_batch_sequences=8)
    small = [bench.generate([n], 20 + n) for n in range(6)]
    bench.engine.step()
    waiting = bench.generate([7] * (30 if large else 370), 10, stream=False, **large)

    def is_answered():
        while sum(not one.results or not one.results[-1].finish_reason for one in small) < 10:
            small.append(bench.generate([len(small) % VOCAB], 20 + len(small) % 7))
        return len(waiting.results) == large.get("num_samples", 1)

    assert steps_until(bench, is_answered) < 300


@BOTH_CACHES
def test_a_prompt_that_nearly_fills_the_cache_starts_under_steady_traffic(paged):
    bench = stand_in(num_blocks=128, paged=paged)
    small = [bench.generate([n], 40 + n) for n in range(8)]
    bench.engine.step()
    large = bench.generate([7] * 1900, 64)

    def has_started():
        while sum(not one.results or not one.results[-1].finish_reason for one in small) < 8:
            small.append(bench.generate([len(small) % VOCAB], 40 + len(small) % 7))
        return large.results

    assert steps_until(bench, has_started) < 100


@BOTH_CACHES
def test_one_that_passed_gives_the_room_back_and_holds_nobody_out(paged):
    bench = stand_in(num_blocks=128, paged=paged)
    first = bench.generate([1] * 750, 150, stream=False)
    bench.engine.step()
    waiting, passing = bench.generate([2] * 1950, 5), bench.generate([3], 1000)
    steps_until(bench, lambda: first.results)
    assert passing.results
    assert not waiting.results
    short = bench.generate([4], 1)
    assert steps_until(bench, lambda: short.results) <= 2
    assert steps_until(bench, lambda: waiting.results) <= 10


@BOTH_CACHES
def test_a_short_request_does_not_wait_for_a_full_cache_to_overflow(paged):
    bench = stand_in(num_blocks=96, paged=paged)
    for n in range(3):
        bench.generate([n], 1000)
    steps_until(bench, lambda: bench.engine.blocks.num_free < 7)
    short = bench.generate([4] * 100, 1)
    assert steps_until(bench, lambda: short.results) <= 3


def test_a_narrow_search_takes_places_from_a_wide_one():
    bench = stand_in(num_blocks=1024)
    bench.generate([1], 400, num_beams=32)
    steps_until(bench, lambda: len(bench.engine.scheduler.running) == 32)
    narrow = bench.generate([2], 1, num_beams=2)
    assert steps_until(bench, lambda: narrow.results) <= 2


def test_a_sequence_holds_the_blocks_that_it_uses_and_not_those_that_it_might():
    bench = stand_in(num_blocks=64)
    for n in range(20):
        bench.generate([n % VOCAB] * 20, 1000, salt=bytes([n]))
    bench.engine.step()
    assert (len(bench.engine.scheduler.running), bench.engine.blocks.num_used) == (20, 40)


@BOTH_CACHES
def test_the_youngest_is_preempted(paged):
    bench = stand_in(num_blocks=6, paged=paged)
    recorders = [bench.generate([n], 60) for n in range(3)]
    steps_until(bench, lambda: bench.engine.scheduler.num_preemptions)
    assert [job.caller for job in bench.engine.scheduler.queue] == recorders[2:]


@pytest.mark.parametrize("options", [{"num_beams": 8}, {"num_samples": 8, "sampling": Sampling(1)}])
def test_samples_and_beams_share_their_prompt_and_copy_only_its_last_block(options):
    bench = stand_in()
    bench.generate([1] * 100, 3, **options)
    with mock.patch.object(bench.engine.runner, "update_cache") as update:
        update.side_effect = type(bench.engine.runner).update_cache.__get__(bench.engine.runner)
        bench.engine.step()
        bench.engine.scheduler.schedule()
        num_used = bench.engine.blocks.num_used
        bench.engine.step()
    ((ops,),) = (call.args for call in update.call_args_list)
    assert ops == [CopyBlock(6, target) for target in range(7, 14)]
    assert num_used == 6 + 8
    assert bench.engine.counters.computed_tokens == 100 + 8


@BOTH_CACHES
def test_samples_that_had_to_wait_find_the_prompt_in_the_cache(paged):
    bench = stand_in(num_blocks=128, paged=paged, max_batch_sequences=4)
    bench.generate([1] * 100, 3, num_samples=20, sampling=Sampling(1.0))
    bench.drain()
    assert bench.engine.counters.computed_tokens == 100 + 20 * 2 + 16 * (100 % BLOCK_SIZE)


@BOTH_CACHES
def test_256_long_sequences_finish_in_a_cache_that_holds_a_quarter_of_them(paged):
    random = np.random.default_rng(0)
    lengths = random.integers(100, 1001, (256, 2)).tolist()
    prompts = [random.integers(0, VOCAB, length).tolist() for length, _ in lengths]
    quarter = sum(blocks_for(sum(pair)) for pair in lengths) // 4
    bench = stand_in(
        quarter, paged, cached=64, max_batch_sequences=256, max_mixed_prefill_tokens=256
    )
    asked = [bench.generate(p, n, stream=False) for p, (_, n) in zip(prompts, lengths, strict=True)]
    bench.drain()
    assert [len(one.ids) for one in asked] == [count for _, count in lengths]
    # Few are computed twice.
    assert bench.engine.scheduler.num_preemptions > 0
    assert bench.engine.counters.computed_tokens < 1.2 * np.sum(lengths)


def test_a_sequence_that_could_never_fit_is_not_queued():
    with pytest.raises(ValueError, match="never fit"):
        stand_in(num_blocks=1).generate([1] * 5, 13)


def waiting_for(length, source_length=0):
    return Sequence(Request(), Prompt([0] * length, source_length=source_length), 5)


def test_a_short_prompt_does_not_wait_for_a_long_one():
    chunks = plan_chunks([waiting_for(1000), waiting_for(10)], Settings.of(max_batch_tokens=64))
    assert [chunk.end for chunk in chunks] == [54, 10]


@given(st.lists(st.integers(1, 40), max_size=8), st.integers(1, 30), st.integers(1, 30))
def test_a_step_has_every_decoding_token_and_spends_its_budget_on_prompts(lengths, alone, mixed):
    limits = Settings.of(max_batch_tokens=alone, max_mixed_prefill_tokens=mixed)
    chunks = plan_chunks(list(map(waiting_for, lengths)), limits)
    budget = min(alone, mixed) if 1 in lengths else alone
    num_prompt = sum(length for length in lengths if length > 1)
    assert sum(chunk.end for chunk in chunks) == lengths.count(1) + min(budget, num_prompt)
    assert all(chunk.is_last == (chunk.end == len(chunk.sequence.token_ids)) for chunk in chunks)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 30))
def test_a_source_is_read_whole_and_only_the_first_may_exceed_the_budget(lengths, budget):
    sequences = [waiting_for(length + 1, length) for length in lengths]
    chunks = plan_chunks(sequences, Settings.of(max_batch_tokens=budget))
    assert all(chunk.end == chunk.sequence.prompt.source_length for chunk in chunks)
    assert lengths[0] <= sum(chunk.end for chunk in chunks) <= max(budget, lengths[0])


@given(st.lists(st.integers(1, 90), max_size=60))
def test_grids_hold_each_item_once_and_fit_their_profile(lengths):
    groups = grid_shapes.into_grids(lengths)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for group in groups:
        columns = max(lengths[index] for index in group)
        largest = grid_shapes.profiles(90, 0)[grid_shapes.profile_for(columns)][-1]
        assert max(len(group) - largest["lines"], columns - largest["columns"]) <= 0
