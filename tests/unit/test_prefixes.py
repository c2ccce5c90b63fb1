"""Shared beginnings are read once, and nothing else is ever shared."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import tiny
from support.stepping import Bench
from triptych_backend.engine.generation import GenerationJob, GenerationOptions, Piece
from triptych_backend.engine.job import Prompt
from triptych_backend.runtime.protocol import BLOCK_ROWS

ROWS = np.random.default_rng(0).normal(size=(2, 20, tiny.WIDTH)).astype(np.float32)
BLOCK_BYTES = BLOCK_ROWS * 2 * 2 * tiny.WIDTH * 4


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
    assert (sharing.engine.num_reused, apart.engine.num_reused) == (5 * 80, 0)
    assert sharing.engine.num_rows == 80 + 6 * (3 + 2)


def test_two_different_images_never_share_a_prefix(words_repository):
    bench, nearly = Bench(words_repository), ROWS[0].copy()
    nearly[0, 0] = np.nextafter(nearly[0, 0], np.float32(9))
    answers(bench, [([1] * 40, rows) for rows in (ROWS[0], ROWS[1], nearly, None)])
    assert bench.engine.num_reused == 0
    answers(bench, [([1] * 40, ROWS[1].copy())])
    assert bench.engine.num_reused == 48


def test_a_page_is_told_from_another_behind_the_same_placeholders(words_repository):
    def keys(rows, at):
        prompt = Prompt([1] * 60, rows, image_at=at)
        return GenerationJob(prompt, GenerationOptions(1), tokenizer, None).prefix_keys

    tokenizer = Bench(words_repository).tokenizer
    first = keys(ROWS[0], 20)
    for other in (keys(ROWS[1], 20), keys(ROWS[0], 21), keys(None, None)):
        assert [a == b for a, b in zip(first, other, strict=True)] == [True, False, False]


def test_a_scored_prompt_is_read_whole(words_repository):
    bench = Bench(words_repository)
    answers(bench, [([1] * 40, None)])
    scored = bench.generate([1] * 40, 1, prompt_logprobs=True)
    bench.drain()
    assert len(Piece.join(scored.results).prompt_scores) == 39


@pytest.fixture(scope="module")
def benches(words_repository):
    tight = {"max_batch_tokens": 20, "max_batch_sequences": 3}
    small = Bench(words_repository, prefix_cache_bytes=5 * BLOCK_BYTES, **tight)
    assert small.engine.decoder.traits.num_blocks == 5
    return small, Bench(words_repository, prefix_cache_bytes=0)


PROMPT = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=7), st.integers(0, 2))


@settings(max_examples=60)
@given(st.lists(PROMPT, min_size=1, max_size=6))
def test_any_order_of_use_and_eviction_gives_the_uncached_answers(benches, prompts):
    cases = [([n for n in runs for _ in range(14)], [*ROWS, None][at]) for runs, at in prompts]
    np.testing.assert_allclose(*(answers(bench, cases) for bench in benches), atol=1e-4)
