"""Qwen3, which is Llama's network with a norm on each head's queries and keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triptych_contract.errors import TriptychError, quote
from triptych_models.families import llama
from triptych_models.family import LanguageFamily

# What transformers takes for a key that config.json lacks, where Llama's default differs.
_DEFAULTS = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def _as_llama(values: Mapping[str, Any]) -> dict[str, Any]:
    return {**_DEFAULTS, **values, "mlp_bias": False, "use_sliding_window": False}


def not_implemented(values: Mapping[str, Any]) -> str | None:
    return llama.not_implemented(_as_llama(values)) or llama.unknown_layer_type(values)


def read(values: Mapping[str, Any]) -> llama.LlamaConfig:
    given = _as_llama(values)
    config = replace(llama.read(given), query_key_norm=True)
    window = given["sliding_window"] if values.get("use_sliding_window") else None
    layer_types = values.get("layer_types")
    if layer_types is None:
        if window is None:
            return config
        num_full = given["max_window_layers"]  # Despite its name, those with no window.
        if type(num_full) is not int:
            raise TriptychError(f"the config's max_window_layers cannot be {quote(num_full)}")
        layers = range(config.num_hidden_layers)
        layer_types = [llama.FULL if layer < num_full else llama.SLIDING for layer in layers]
    return llama.with_sliding_window(config, window, layer_types)


FAMILY = LanguageFamily(
    config_class=llama.LlamaConfig,
    read_config=read,
    not_implemented=not_implemented,
    network=llama.Llama,
    weight_map=llama.weight_map,
    reference_class="Qwen3ForCausalLM",
)
