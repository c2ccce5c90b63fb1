"""Gemma 3's text model.

Its block is Llama's, with a norm on each head's queries and keys, and norms after attention and
the MLP. Most layers have a sliding window, and those have a rotary base of their own.
"""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor, nn

from triptych_contract.errors import quote
from triptych_models.configs import read_config, unusual_option
from triptych_models.families import llama
from triptych_models.family import LanguageFamily
from triptych_models.layers import ops
from triptych_models.layers.rotary import Angles, CosSin
from triptych_models.weight_map import Stored, WeightMap

# What transformers takes for a key that config.json lacks, where Llama's default differs.
_DEFAULTS = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "rope_theta": 1_000_000.0,
}
# Any other value of these makes it a network that is not implemented.
_USUAL = {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
}


@dataclass(frozen=True)
class Gemma3Config(llama.LlamaConfig):
    """Llama's rotary fields are for the layers that have no window."""

    query_pre_attn_scalar: float = 256
    rope_local_base_freq: float = 10000.0

    def local_frequencies(self) -> Tensor:
        plain = llama.LlamaConfig(head_dim=self.head_size, rope_theta=self.rope_local_base_freq)
        return plain.frequencies()


@dataclass(frozen=True)
class _OwnKeys:
    query_pre_attn_scalar: float = Gemma3Config.query_pre_attn_scalar
    rope_local_base_freq: float = Gemma3Config.rope_local_base_freq
    # Without `layer_types`, the last of every so many layers has no window.
    sliding_window_pattern: int = 6


def _rope(values: Mapping[str, Any], layer_type: str) -> dict[str, Any]:
    """One kind of layer's rotary parameters. `rope_scaling` is the older form of the full ones'."""
    by_layer_type = values.get("rope_parameters") or {}
    rope = dict(by_layer_type.get(layer_type) or {"rope_type": "default"})
    if layer_type == llama.FULL:
        rope |= values.get("rope_scaling") or {}
    return rope


def _as_llama(values: Mapping[str, Any]) -> dict[str, Any]:
    given = {**_DEFAULTS, **values}
    return given | {
        "hidden_act": given["hidden_activation"],
        "rope_scaling": _rope(values, llama.FULL),
        "mlp_bias": False,
        "use_sliding_window": False,
    }


def _unusual_rope(values: Mapping[str, Any]) -> str | None:
    scaling = values.get("rope_scaling") or {}
    if not isinstance(scaling, dict):
        return f"rope_scaling {quote(scaling)}"
    by_layer_type = values.get("rope_parameters") or {}
    if not isinstance(by_layer_type, dict) or not all(
        kind in (llama.FULL, llama.SLIDING) and isinstance(rope, dict | None)
        for kind, rope in by_layer_type.items()
    ):
        return "rope_parameters that are not listed by layer type"
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    option = unusual_option(_rope(values, llama.SLIDING), plain)
    return f"{option} in its sliding layers" if option else None


def not_implemented(values: Mapping[str, Any]) -> str | None:
    option = unusual_option(values, _USUAL) or _unusual_rope(values)
    if option:
        return f"Gemma 3 with {option} is not implemented"
    return llama.not_implemented(_as_llama(values)) or llama.unknown_layer_type(values)


def read(values: Mapping[str, Any]) -> Gemma3Config:
    given = _as_llama(values)
    local_rope = _rope(values, llama.SLIDING)
    if "rope_theta" in local_rope:
        given["rope_local_base_freq"] = local_rope["rope_theta"]
    own = read_config(_OwnKeys, given)
    shared = replace(llama.read(given), query_key_norm=True)
    layer_types = values.get("layer_types")
    if layer_types is None:
        layer_types = [
            llama.SLIDING if number % own.sliding_window_pattern else llama.FULL
            for number in range(1, shared.num_hidden_layers + 1)
        ]
    shared = llama.with_sliding_window(shared, given["sliding_window"], layer_types)
    return Gemma3Config(
        **asdict(shared),
        query_pre_attn_scalar=own.query_pre_attn_scalar,
        rope_local_base_freq=own.rope_local_base_freq,
    )


class Block(llama.Block):
    def __init__(self, config: Gemma3Config, layer: int) -> None:
        scale = config.query_pre_attn_scalar**-0.5
        super().__init__(config, llama.causal_attention(config, layer, scale))
        self.attention_out_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp_out_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, cos_sin: CosSin) -> Tensor:
        x = x + self.attention_out_norm(self.attend(x, cos_sin))
        out: Tensor = x + self.mlp_out_norm(self.mlp(self.mlp_norm(x)))
        return out


class Gemma3(nn.Module):
    """Called as `Llama` is."""

    def __init__(self, config: Gemma3Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.angles = Angles(config.frequencies())
        self.local_angles = Angles(config.local_frequencies())
        self.blocks = nn.ModuleList(Block(config, n) for n in range(config.num_hidden_layers))
        self.head = ops.OutputHead(
            config.hidden_size, config.vocab_size, config.rms_norm_eps, rms=True
        )

    def forward(
        self, embeds: Tensor, positions: Tensor, logit_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        cos_sin = self.angles(positions)
        local_cos_sin = self.local_angles(positions)
        x = embeds
        for layer, block in enumerate(self.blocks):
            x = block(x, local_cos_sin if self.config.window(layer) else cos_sin)
        outputs: tuple[Tensor, Tensor] = self.head(x, logit_rows)
        return outputs


def weight_map(config: Gemma3Config, keys: Collection[str]) -> WeightMap:
    shared = llama.weight_map(config, keys)
    parameters = dict(shared.parameters)
    base = llama.body_prefix(keys)
    for layer in range(config.num_hidden_layers):
        for ours, theirs in (
            ("attention_out_norm", "post_attention_layernorm"),
            ("mlp_norm", "pre_feedforward_layernorm"),
            ("mlp_out_norm", "post_feedforward_layernorm"),
        ):
            key = f"{base}layers.{layer}.{theirs}.weight"
            parameters[f"blocks.{layer}.{ours}.weight"] = Stored(key)
    # Every norm multiplies by one more than its stored weight.
    for name, stored in parameters.items():
        if stored.key.endswith("norm.weight"):
            parameters[name] = replace(stored, convert=lambda weight: weight + 1)
    # Embeddings are scaled as they are looked up. The head, even a tied one, is not.
    tokens = parameters["tokens.weight"]
    parameters["tokens.weight"] = replace(tokens, factor=config.hidden_size**0.5)
    return replace(shared, parameters=parameters)


FAMILY = LanguageFamily(
    config_class=Gemma3Config,
    read_config=read,
    not_implemented=not_implemented,
    network=Gemma3,
    weight_map=weight_map,
    reference_class="Gemma3ForCausalLM",
    usual_bos_id=2,
    usual_eos_id=1,
)
