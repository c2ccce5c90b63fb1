"""Qwen3 on random weights, against transformers."""

import pytest
import transformers

from support.decoders import WINDOW, check_engine, export_past_the_gate, save_decoder
from triptych import TriptychError
from triptych_models.families import qwen3

SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("runtime", "changes"),
    [
        ("onnxruntime", SLIDING),
        pytest.param("torch", SLIDING | {"attention_bias": True}, marks=pytest.mark.slow),
        pytest.param("onnxruntime", {"tie_word_embeddings": True}, marks=pytest.mark.long),
    ],
)
def test_it_passes_the_gate_and_writes_what_transformers_writes(tmp_path, runtime, changes):
    checkpoint = save_decoder(tmp_path / "qwen3", "qwen3", **changes)
    check_engine(checkpoint, export_past_the_gate(checkpoint, tmp_path / "models", runtime))


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"sliding_window": 9, "max_window_layers": 2, "num_key_value_heads": None},
        {"use_sliding_window": True},
        {"use_sliding_window": True, "sliding_window": None},
        {"use_sliding_window": True, "max_window_layers": 0},
        {**SLIDING, "layer_types": ["sliding_attention", "full_attention"] * 16},
    ],
)
def test_a_config_means_what_it_means_to_transformers(values):
    ours, theirs = qwen3.read(values), transformers.Qwen3Config(**values)
    windows = [theirs.sliding_window if "sliding" in one else None for one in theirs.layer_types]
    assert list(map(ours.window, range(ours.num_hidden_layers))) == windows
    assert (ours.kv_heads, ours.head_size) == (theirs.num_key_value_heads, theirs.head_dim)
    for key in ("vocab_size", "max_position_embeddings", "intermediate_size", "rms_norm_eps"):
        assert getattr(ours, key) == getattr(theirs, key)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_type 'yarn'"),
        ({"layer_types": ["linear_attention"] * 32}, "'linear_attention' in layer_types"),
        ({"is_causal": False}, "is_causal False"),
    ],
)
def test_an_option_that_is_not_implemented_is_named(values, cause):
    assert cause in qwen3.not_implemented(values)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"layer_types": ["full_attention"]}, "layer_types must list its 32 layers"),
        ({"layer_types": ["sliding_attention"] * 32}, "sliding_window cannot be None"),
        (SLIDING | {"sliding_window": 0}, "sliding_window cannot be 0"),
        (SLIDING | {"max_window_layers": "all"}, "max_window_layers cannot be 'all'"),
    ],
)
def test_a_config_that_makes_no_sense_is_refused_by_name(values, cause):
    with pytest.raises(TriptychError, match=cause):
        qwen3.read(values)
