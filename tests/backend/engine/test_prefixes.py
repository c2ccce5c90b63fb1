"""Shared beginnings are read once, and nothing else is ever shared."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import tiny
from support.stepping import Bench
from triptych_backend.engine.continuation import Piece
from triptych_backend.runtime.cache_ops import BLOCK_SIZE

ROWS = np.random.default_rng(0).normal(size=(2, 20, tiny.WIDTH)).astype(np.float32)
BLOCK_BYTES = BLOCK_SIZE * 2 * 2 * tiny.WIDTH * 4


def answers(bench, cases):
    asked = [bench.generate(ids, 3, rows, logprobs=True) for ids, rows in cases]
    bench.drain()
    return [[one.logprob for one in Piece.join(answer.results).scores] for answer in asked]


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_prompts_that_come_together_read_their_prefix_once(tiny_export, runtime):
    cases = [([*range(60), n, n, n], ROWS[0]) for n in range(6)]
    sharing = Bench(tiny_export(runtime), max_batch_tokens=24, draft_tokens=0)
    apart = Bench(tiny_export(runtime), prefix_cache_bytes=0)
    np.testing.assert_allclose(answers(sharing, cases), answers(apart, cases), atol=1e-4)
    assert (sharing.engine.scheduler.num_reused, apart.engine.scheduler.num_reused) == (5 * 80, 0)
    assert sharing.engine.counters.computed_tokens == 80 + 6 * (3 + 2)


def test_two_different_images_never_share_a_prefix(words_repository):
    bench, nearly = Bench(words_repository), ROWS[0].copy()
    nearly[0, 0] = np.nextafter(nearly[0, 0], np.float32(9))
    answers(bench, [([1] * 40, rows) for rows in (ROWS[0], ROWS[1], nearly, None)])
    assert bench.engine.scheduler.num_reused == 0
    answers(bench, [([1] * 40, ROWS[1].copy())])
    assert bench.engine.scheduler.num_reused == 48


def cached_tokens(bench, **asked):
    answer = bench.generate([1] * 100, 1, **asked)
    bench.drain()
    return answer.results[0].num_cached_tokens


def test_an_image_is_told_from_another_behind_the_same_placeholders(words_repository):
    bench, first = Bench(words_repository), (20, ROWS[0])
    others = [first], [(20, ROWS[1])], [(21, ROWS[0])], [], [first, (50, ROWS[1])], [first]
    assert [cached_tokens(bench, images=images) for images in others] == [0, 16, 16, 16, 48, 96]


def test_requests_with_different_salts_share_nothing(words_repository):
    bench, salts = Bench(words_repository), (b"", b"a", b"b", b"a", b"")
    assert [cached_tokens(bench, salt=salt) for salt in salts] == [0, 0, 0, 96, 96]


def test_an_answer_is_a_prefix_of_the_next_turn(words_repository):
    bench = Bench(words_repository)
    first = bench.generate([1] * 10, 40)
    bench.drain()
    second = bench.generate([1] * 10 + first.ids + [2, 3], 1)
    bench.drain()
    assert second.results[0].num_cached_tokens == 48


def test_a_scored_prompt_is_read_whole(words_repository):
    bench = Bench(words_repository)
    answers(bench, [([1] * 40, None)])
    scored = bench.generate([1] * 40, 1, prompt_logprobs=True)
    bench.drain()
    assert len(Piece.join(scored.results).prompt_scores) == 39


@pytest.fixture(scope="module", params=["onnxruntime", "torch"])
def benches(request, tiny_export, words_repository):
    tight = {"max_batch_tokens": 20, "max_batch_sequences": 3, "cache_tokens": 200}
    small = Bench(tiny_export(request.param), prefix_cache_bytes=5 * BLOCK_BYTES, **tight)
    assert small.engine.runner.info.max_cached_blocks == 5
    return small, Bench(words_repository, prefix_cache_bytes=0)


PROMPT = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=7), st.integers(0, 2))


@settings(max_examples=60)
@given(st.lists(PROMPT, min_size=1, max_size=6))
def test_any_order_of_use_and_eviction_gives_the_uncached_answers(benches, prompts):
    cases = [([n for n in runs for _ in range(14)], [*ROWS, None][at]) for runs, at in prompts]
    np.testing.assert_allclose(*(answers(bench, cases) for bench in benches), atol=1e-4)
