"""Qwen2, which is Llama's network with a bias on the queries, keys and values, and no other."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triptych_models.families import llama
from triptych_models.family import LanguageFamily


def read(values: Mapping[str, Any]) -> llama.LlamaConfig:
    config = llama.read({**values, "attention_bias": False, "mlp_bias": False})
    return replace(config, qkv_bias=True)


FAMILY = LanguageFamily(
    config_class=llama.LlamaConfig,
    read_config=read,
    not_implemented=llama.not_implemented,
    network=llama.Llama,
    weight_map=llama.weight_map,
    reference_class="Qwen2ForCausalLM",
)
