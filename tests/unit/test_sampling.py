import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from triptych_backend.engine.sampling import Sampler, Sampling
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.picking import pick_tokens
from triptych_backend.runtime.picking import pick_token
from triptych_backend.runtime.protocol import Pick

LOGITS = np.array([2.0, -1.0, 1.5, 0.2, 1.0, -3.0, 0.7, 0.0], np.float32)


def draw(sampler):
    token = pick_token(LOGITS, sampler.next_pick())
    sampler.record(token)
    return token


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 1), (2, 3, 1), (1, 0, 0.7), (1.5, 5, 0.8)],
)
def test_draws_follow_the_distribution_that_transformers_samples(temperature, top_k, top_p):
    scores = torch.from_numpy(LOGITS)[None] / temperature
    scores = transformers.TopKLogitsWarper(top_k or 99)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    sampler = Sampler(Sampling(temperature, top_k, top_p, seed=0), [])
    shares = np.bincount([draw(sampler) for _ in range(8000)], minlength=8) / 8000

    np.testing.assert_allclose(shares, expected, atol=0.02)
    assert not shares[expected == 0].any()


def test_draws_from_a_large_vocabulary_are_as_likely_as_their_tokens():
    logits, places = np.full(1000, -np.inf, np.float32), [0, 1, 255, 256, 257, 700, 998, 999]
    logits[places] = LOGITS
    sampler = Sampler(Sampling(temperature=1, seed=0), [])
    drawn = [pick_token(logits, sampler.next_pick()) for _ in range(8000)]
    shares = np.bincount(drawn, minlength=1000) / 8000
    np.testing.assert_allclose(shares, torch.from_numpy(logits).softmax(-1), atol=0.02)
    assert set(drawn) == set(places)


def picks(count, prompt=(), **options):
    sampler = Sampler(Sampling(**options), prompt)
    return [draw(sampler) for _ in range(count)]


def test_frequency_counts_each_use_and_presence_only_the_first():
    assert picks(6, frequency_penalty=0.3) == [0, 0, 2, 0, 2, 0]
    assert picks(4, presence_penalty=0.6) == [0, 2, 0, 0]


def test_only_the_repetition_penalty_looks_at_the_prompt():
    assert picks(1, [0], repetition_penalty=2) == [2]
    assert picks(1, [0], presence_penalty=2, frequency_penalty=2) == [0]


def test_without_a_seed_requests_differ():
    assert picks(64, temperature=5) != picks(64, temperature=5)


VOCAB = 300
TOKENS = st.integers(0, VOCAB - 1)
PICKS = st.builds(
    Pick,
    temperature=st.sampled_from([0, 1e-40, 0.3, 1, 4, 3e38]),
    top_k=st.sampled_from([-1, 0, 1, 5, VOCAB, 2**31 - 1]),
    top_p=st.sampled_from([1e-30, 0.3, 0.9, 1]),
    key=st.integers(0, 2**64 - 1),
    repetition_penalty=st.sampled_from([1e-38, 0.5, 1.3, 3e38]),
    repeated=st.lists(TOKENS, unique=True, max_size=40),
    lowered=st.dictionaries(TOKENS, st.sampled_from([-2, 0.5, np.inf]), max_size=40),
)


@given(st.lists(PICKS, min_size=1, max_size=6), st.integers(0, 2**32))
def test_a_batch_on_the_device_gets_the_tokens_that_each_row_gets_on_the_host(batch, seed):
    logits = np.random.default_rng(seed).normal(0, 2, (len(batch), VOCAB)).astype(np.float32)
    expected = [pick_token(row, pick) for row, pick in zip(logits, batch, strict=True)]
    assert pick_tokens(torch.tensor(logits), batch, Device()).tolist() == expected


@given(PICKS)
def test_a_row_of_nan_indexes_nothing_out_of_range_and_leaves_its_neighbour_alone(pick):
    logits = np.random.default_rng(0).normal(0, 2, (2, VOCAB)).astype(np.float32)
    logits[0] = np.nan
    poisoned, beside = pick_tokens(torch.tensor(logits), [pick, pick], Device()).tolist()
    assert 0 <= poisoned < VOCAB
    assert beside == pick_token(logits[1], pick)
