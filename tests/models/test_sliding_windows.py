"""Mistral and Gemma 3 on random weights, and all that the families with windows share."""

import json
from functools import cache

import pytest
import torch
import transformers
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding

from support import tiny
from support.decoders import (
    NEW_TOKENS,
    PROMPTS,
    WINDOW,
    Reference,
    check_engine,
    export_past_the_gate,
    save_decoder,
)
from support.pretend_gpu import pretend_gpu
from support.serving import served, together
from support.stepping import Bench
from triptych import TriptychError
from triptych_export import language_models, sources
from triptych_export.export import ExportOptions, export
from triptych_export.families.any_encoder.model import EncoderModel
from triptych_export.verify import verify
from triptych_models.families import gemma3, mistral

FULL, SLIDING = "full_attention", "sliding_attention"
LINEAR = {"rope_type": "linear", "factor": 8.0}
CONFIGS = {
    "qwen3": {"use_sliding_window": True, "max_window_layers": 1},
    "mistral": {},
    "gemma3_text": {
        "layer_types": [SLIDING, FULL, SLIDING],
        "query_pre_attn_scalar": 90,
        "rope_parameters": {
            FULL: {**LINEAR, "rope_theta": 5000.0},
            SLIDING: {"rope_type": "default", "rope_theta": 50.0},
        },
    },
}
slow, long = pytest.mark.slow, pytest.mark.long


def gemma_tokenizer():
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581", "a", "\u2581a"]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = {token: index for index, token in enumerate(tokens)}
    return transformers.GemmaTokenizer(vocab=vocab, merges=[("\u2581", "a")], add_bos_token=True)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    tokenizers = {
        "qwen3": tiny.byte_tokenizer,
        "mistral": tiny.byte_fallback_tokenizer,
        "gemma3_text": gemma_tokenizer,
    }

    @cache
    def save(family):
        folder = tmp_path_factory.mktemp("windows") / family
        tokenizer = tokenizers[family]()
        return save_decoder(folder, family, tokenizer, sliding_window=WINDOW, **CONFIGS[family])

    return save


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    @cache
    def repository(family, runtime):
        folder = tmp_path_factory.mktemp(runtime) / "models"
        return export_past_the_gate(checkpoint(family), folder, runtime)

    return repository


@pytest.mark.parametrize(
    ("family", "runtime"),
    [
        ("gemma3_text", "torch"),
        pytest.param("gemma3_text", "onnxruntime", marks=slow),
        pytest.param("mistral", "onnxruntime", marks=slow),
        pytest.param("mistral", "torch", marks=slow),
    ],
)
def test_it_passes_the_gate_and_writes_what_transformers_writes(
    checkpoint, exported, family, runtime
):
    check_engine(checkpoint(family), exported(family, runtime))


@long
@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_the_server_writes_what_transformers_writes(checkpoint, exported, runtime):
    with served(*(exported(family, runtime) for family in CONFIGS)) as server:
        for family in CONFIGS:
            reference = Reference(checkpoint(family))

            def ask(text, family=family):
                return server.client.generate(family, text, max_tokens=NEW_TOKENS, ignore_eos=True)

            expected = [reference.generate(reference.tokenizer.encode(text)) for text in PROMPTS]
            assert [one.token_ids for one in together(ask, PROMPTS)] == expected


@pytest.mark.parametrize("interpreted", [False, pytest.param(True, marks=long)])
def test_the_fused_and_captured_network_writes_the_same(checkpoint, exported, interpreted):
    repository = exported("gemma3_text", "torch")
    with pretend_gpu(repository, interpreted=interpreted) as device:
        bench = Bench(repository, max_batch_sequences=2, max_batch_tokens=14)
    reference = Reference(checkpoint("gemma3_text"))
    prompts = [reference.tokenizer.encode(text) for text in PROMPTS[2:]]
    answers = [bench.generate(ids, 4) for ids in prompts]
    bench.drain()
    assert [one.ids for one in answers] == [reference.generate(ids, 4) for ids in prompts]
    assert device.counts["replay"] == bench.engine.counters.steps


@long
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize(
    ("runtime", "precision"), [("onnxruntime", "int8"), ("torch", "fp16"), ("torch", "bf16")]
)
def test_rounded_it_passes_the_gate(checkpoint, tmp_path, family, runtime, precision):
    export_past_the_gate(checkpoint(family), tmp_path / "models", runtime, precision)


@long
def test_split_over_ranks_it_writes_the_same(checkpoint, exported):
    repository = exported("gemma3_text", "torch")
    check_engine(checkpoint("gemma3_text"), repository, tensor_parallel=2, pipeline_parallel=2)


@slow
def test_the_gate_sees_a_window_that_is_one_token_too_long(checkpoint, exported, tmp_path):
    other = tiny.variant(checkpoint("mistral"), tmp_path / "other", {"sliding_window": WINDOW - 1})
    (manifest,) = verify(exported("mistral", "onnxruntime"), source=str(other))
    assert not all(one.passed for one in manifest.fidelity)


@slow
def test_tensorrt_is_refused_with_the_runtimes_that_would_do(checkpoint, tmp_path):
    with pytest.raises(TriptychError, match="does not run on tensorrt; it needs --runtime"):
        export(str(checkpoint("mistral")), tmp_path, ExportOptions(runtime="tensorrt"))


@long
@pytest.mark.parametrize("family", CONFIGS)
def test_an_export_from_when_it_was_served_as_an_encoder_still_verifies(
    checkpoint, tmp_path, family
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(language_models, "generates", lambda _: False)
        export(str(checkpoint(family)), tmp_path, ExportOptions(precision="fp32"))
    (manifest,) = verify(tmp_path)
    assert not manifest.generates
    assert {one.passed for one in manifest.fidelity} == {True}


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"sliding_window": 512, "sliding_window_pattern": 4, "query_pre_attn_scalar": 168},
        {"rope_theta": 5e5, "rope_local_base_freq": 300.0, "rope_scaling": LINEAR},
        CONFIGS["gemma3_text"] | {"num_hidden_layers": 3},
    ],
)
def test_gemmas_config_means_what_it_means_to_transformers(values):
    assert gemma3.not_implemented(values) is None
    ours = gemma3.read(values)
    theirs = transformers.Gemma3TextConfig(**json.loads(json.dumps(values)))
    windows = [theirs.sliding_window if one == SLIDING else None for one in theirs.layer_types]
    assert list(map(ours.window, range(ours.num_hidden_layers))) == windows
    rotary = Gemma3RotaryEmbedding(theirs)
    assert torch.equal(ours.frequencies(), rotary.full_attention_inv_freq)
    assert torch.equal(ours.local_frequencies(), rotary.sliding_attention_inv_freq)
    for key in ("vocab_size", "hidden_size", "query_pre_attn_scalar", "tie_word_embeddings"):
        assert getattr(ours, key) == getattr(theirs, key)


@pytest.mark.parametrize("values", [{}, {"sliding_window": None}, {"use_sliding_window": False}])
def test_mistrals_config_means_what_it_means_to_transformers(values):
    ours, theirs = mistral.read(values), transformers.MistralConfig(**values)
    assert {ours.window(layer) for layer in range(32)} == {theirs.sliding_window}
    assert (ours.kv_heads, ours.head_size) == (theirs.num_key_value_heads, theirs.head_dim)


@pytest.mark.parametrize(
    ("family", "values", "cause"),
    [
        (gemma3, {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        (gemma3, {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0"),
        (gemma3, {"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        (gemma3, {"rope_scaling": {"rope_type": "yarn"}}, "rope_type 'yarn'"),
        (gemma3, {"rope_parameters": {SLIDING: LINEAR}}, "'linear' in its sliding layers"),
        (gemma3, {"rope_parameters": LINEAR}, "not listed by layer type"),
        (gemma3, {"layer_types": ["chunked_attention"]}, "'chunked_attention' in layer_types"),
        (mistral, {"layer_types": [FULL, SLIDING]}, "layer_types"),
        (mistral, {"rope_parameters": {"rope_type": "yarn"}}, "rope_type 'yarn'"),
    ],
)
def test_an_option_that_is_not_implemented_is_named(family, values, cause):
    assert cause in family.not_implemented(values)


def test_a_gemma_that_reads_both_ways_is_served_as_an_encoder(checkpoint, tmp_path):
    config = {"use_bidirectional_attention": True}
    folder = tiny.variant(checkpoint("gemma3_text"), tmp_path / "both-ways", config)
    assert isinstance(sources.open_any_source(str(folder)), EncoderModel)
