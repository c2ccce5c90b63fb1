"""256 sequences of 100 to 1,000 tokens in and out, in a cache that holds a quarter of them."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers

from support import recalling
from support.serving import served, together
from triptych import Client
from triptych_export import samples
from triptych_export.export import ExportOptions, export

RUNTIMES = ["onnxruntime", "torch"]
REAL = "distilbert/distilgpt2"
# Each of two logits may be off by the gate's limit for fp32.
NEAR_TIE = 2e-3


def answers(source, runtime, folder, prompts, counts):
    export(source, folder, ExportOptions("lm", runtime, "fp32", skip_verify=True))
    limits = {
        "cache_tokens": (sum(map(len, prompts)) + sum(counts)) // 4,
        "max_batch_sequences": 256,
        "max_mixed_prefill_tokens": 256,
    }
    with served(folder, **limits) as server, Client(server.url, 3600) as client:

        def ask(number):
            options = {"max_tokens": counts[number], "ignore_eos": True}
            return client.generate("lm", prompts[number], **options).token_ids

        found = together(ask, range(len(prompts)))
        assert server.settled("triptych_cache_blocks_used", "lm") == 0
        preemptions = server.metric("triptych_preemptions_total", "lm")
    print(f"{preemptions:.0f} preemptions")
    assert preemptions > 0
    return found


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnxruntime", pytest.param("torch", marks=pytest.mark.long)])
def test_a_deterministic_model_gives_each_the_text_that_it_has_alone(runtime, tmp_path):
    random = np.random.default_rng(0)
    lengths, counts = random.integers(100, 1001, (2, 256)).tolist()
    prompts = [random.integers(0, 256, length).tolist() for length in lengths]
    source = str(recalling.save(tmp_path / "recalling"))
    found = answers(source, runtime, tmp_path / "models", prompts, counts)
    assert found == list(map(recalling.text_after, prompts, counts))


@pytest.fixture(scope="module")
def largest_loss():
    """Gives how far an answer's worst token is below the best, by transformers' logits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)

    @cache
    @torch.no_grad()
    def measure(prompt, answer):
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        return float((logits.amax(1) - logits[range(len(answer)), answer]).max())

    return measure


@pytest.mark.long
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_real_weights_differ_from_transformers_only_at_a_near_tie(runtime, largest_loss, tmp_path):
    random = np.random.default_rng(0)
    # Its context is 1,024 tokens, so the pairs that would not fit are left out.
    pairs = [pair for pair in random.integers(100, 1001, (999, 2)).tolist() if sum(pair) <= 1024]
    lengths, counts = zip(*pairs[:256], strict=True)
    prose = transformers.AutoTokenizer.from_pretrained(REAL).encode(samples.prose())
    starts = random.choice(len(prose) - 1000, 256, replace=False)
    prompts = [prose[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    found = answers(REAL, runtime, tmp_path, prompts, counts)
    assert tuple(map(len, found)) == counts
    losses = [largest_loss(tuple(a), tuple(b)) for a, b in zip(prompts, found, strict=True)]
    print(f"{np.count_nonzero(losses)} texts differ, by at most {max(losses):.2g}")
    assert max(losses) <= NEAR_TIE
