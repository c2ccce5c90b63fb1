import numpy as np
import pytest
import torch
import transformers

from triptych_backend.engine.sampling import Sampler, Sampling

LOGITS = np.array([2.0, -1.0, 1.5, 0.2, 1.0, -3.0, 0.7, 0.0], np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 1), (2, 3, 1), (1, 0, 0.7), (1.5, 5, 0.8)],
)
def test_draws_follow_the_distribution_that_transformers_samples(temperature, top_k, top_p):
    scores = torch.from_numpy(LOGITS)[None] / temperature
    scores = transformers.TopKLogitsWarper(top_k or 99)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    sampler = Sampler(Sampling(temperature, top_k, top_p, seed=0), [])
    shares = np.bincount([sampler.pick(LOGITS) for _ in range(8000)], minlength=8) / 8000

    np.testing.assert_allclose(shares, expected, atol=0.02)
    assert not shares[expected == 0].any()


def picks(count, prompt=(), **options):
    sampler = Sampler(Sampling(**options), prompt)
    return [sampler.pick(LOGITS) for _ in range(count)]


def test_frequency_counts_each_use_and_presence_only_the_first():
    assert picks(6, frequency_penalty=0.3) == [0, 0, 2, 0, 2, 0]
    assert picks(4, presence_penalty=0.6) == [0, 2, 0, 0]


def test_only_the_repetition_penalty_looks_at_the_prompt():
    assert picks(1, [0], repetition_penalty=2) == [2]
    assert picks(1, [0], presence_penalty=2, frequency_penalty=2) == [0]


def test_without_a_seed_requests_differ():
    assert picks(64, temperature=5) != picks(64, temperature=5)
