"""Mistral, which is Llama's network with no biases, and a sliding window in all layers or none."""

from collections.abc import Mapping
from typing import Any

from triptych_models.families import llama
from triptych_models.family import LanguageFamily

# What transformers takes for a key that config.json lacks, where Llama's default differs.
_DEFAULTS = {
    "max_position_embeddings": 131072,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
# Mistral's network does not read these keys, whatever config.json says.
_FIXED = {"attention_bias": False, "mlp_bias": False, "use_sliding_window": False}


def not_implemented(values: Mapping[str, Any]) -> str | None:
    if "layer_types" in values:  # transformers then loads another family, Ministral.
        return "Mistral with layer_types is not implemented"
    return llama.not_implemented({**values, **_FIXED})


def read(values: Mapping[str, Any]) -> llama.LlamaConfig:
    given = {**_DEFAULTS, **values, **_FIXED}
    config = llama.read(given)
    if given["sliding_window"] is None:
        return config
    layer_types = [llama.SLIDING] * config.num_hidden_layers
    return llama.with_sliding_window(config, given["sliding_window"], layer_types)


FAMILY = LanguageFamily(
    config_class=llama.LlamaConfig,
    read_config=read,
    not_implemented=not_implemented,
    network=llama.Llama,
    weight_map=llama.weight_map,
    reference_class="MistralForCausalLM",
    usual_bos_id=1,
    usual_eos_id=2,
)
