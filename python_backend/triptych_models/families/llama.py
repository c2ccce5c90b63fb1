"""Llama's block, which many other families share, and a decoder made of such blocks."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from triptych_contract.errors import TriptychError, quote
from triptych_models.configs import head_size, read_config
from triptych_models.family import DecoderSizes, LanguageFamily
from triptych_models.layers import ops
from triptych_models.layers.experts import Experts
from triptych_models.layers.rotary import Angles, CosSin, Rotate
from triptych_models.weight_map import Stored, WeightMap, first_present

_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor")
# The keys of a config's rotary parameters that each `rope_type` reads.
_ROPE_KEYS = {
    "default": ("rope_theta",),
    "linear": ("rope_theta", "factor"),
    "llama3": ("rope_theta", *_SCALING_KEYS, "original_max_position_embeddings"),
}
# Fields that a family's own reader sets. A key of the same name in config.json does not.
_SET_BY_A_FAMILY = ("sparse_layers", "query_key_norm", "sliding_window", "sliding_layers")

# The entries of a config's `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"


@dataclass(frozen=True)
class LlamaConfig:
    """`factor` slows the rotation: all of it, or with `low_freq_factor` its slow part alone."""

    vocab_size: int = 32000
    max_position_embeddings: int = 2048
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    qkv_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10000.0
    factor: float = 1.0
    low_freq_factor: float | None = None
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    sparse_layers: Sequence[int] = ()
    n_routed_experts: int = 64
    n_shared_experts: int = 2
    num_experts_per_tok: int = 6
    moe_intermediate_size: int = 896
    routed_scaling_factor: float = 1.0
    query_key_norm: bool = False
    sliding_window: int | None = None
    sliding_layers: Sequence[int] = ()

    def window(self, layer: int) -> int | None:
        return self.sliding_window if layer in self.sliding_layers else None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or head_size(self.hidden_size, self.num_attention_heads)

    def sizes(self) -> DecoderSizes:
        return DecoderSizes(
            vocab_size=self.vocab_size,
            context_tokens=self.max_position_embeddings,
            width=self.hidden_size,
            num_layers=self.num_hidden_layers,
            num_kv_heads=self.kv_heads,
            head_size=self.head_size,
        )

    def frequencies(self) -> Tensor:
        """In fp32 and in transformers' order of operations, since far positions magnify a bit."""
        steps = torch.arange(0, self.head_size, 2, dtype=torch.float32, device="cpu")
        plain: Tensor = 1.0 / self.rope_theta ** (steps / self.head_size)
        low = self.low_freq_factor
        if not low:
            return plain / self.factor
        turns = self.original_max_position_embeddings / (2 * math.pi / plain)
        kept = ((turns - low) / (self.high_freq_factor - low)).clamp(0, 1)
        blended: Tensor = (1 - kept) * plain / self.factor + kept * plain
        return blended


def _rope(values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return given, {}
    return given.get("rope_type", given.get("type", "default")), given


def not_implemented(values: Mapping[str, Any]) -> str | None:
    kind, rope = _rope(values)
    part = rope.get("partial_rotary_factor", values.get("partial_rotary_factor", 1))
    for key, value, allowed in (
        ("rope_type", kind, tuple(_ROPE_KEYS)),
        ("partial_rotary_factor", part, (1, None)),
        ("use_sliding_window", values.get("use_sliding_window"), (False, None)),
        ("is_causal", values.get("is_causal"), (True, None)),
    ):
        if value not in allowed:
            return f"a model with {key} {quote(value)} is not implemented"
    return None


def read(values: Mapping[str, Any]) -> LlamaConfig:
    if reason := not_implemented(values):
        raise TriptychError(reason)
    kind, rope = _rope(values)
    left_out = (*_SCALING_KEYS, *_SET_BY_A_FAMILY)
    given = {key: value for key, value in values.items() if key not in left_out}
    given |= {key: rope[key] for key in _ROPE_KEYS[kind] if key in rope}
    given["qkv_bias"] = given.get("attention_bias")
    config = read_config(LlamaConfig, given)
    if config.num_attention_heads % config.kv_heads or config.head_size % 2:
        raise TriptychError(
            f"the config's {config.num_attention_heads} heads of {config.head_size} must be of "
            f"even size, and divide among its {config.kv_heads} num_key_value_heads"
        )
    return config


def unknown_layer_type(values: Mapping[str, Any]) -> str | None:
    """For the `not_implemented` of a family that reads `layer_types`."""
    layer_types = values.get("layer_types")
    if isinstance(layer_types, list):
        for kind in layer_types:
            if kind not in (FULL, SLIDING):
                return f"a model with {quote(kind)} in layer_types is not implemented"
    return None


def with_sliding_window(config: LlamaConfig, window: Any, layer_types: Any) -> LlamaConfig:
    """`window` and `layer_types` are as config.json has them, so they are checked here."""
    if not isinstance(layer_types, list) or len(layer_types) != config.num_hidden_layers:
        raise TriptychError(
            f"the config's layer_types must list its {config.num_hidden_layers} layers, "
            f"and is {quote(layer_types)}"
        )
    layers = [index for index, kind in enumerate(layer_types) if kind == SLIDING]
    if not layers:
        return config
    if type(window) is not int or window < 1:
        raise TriptychError(
            f"the config has {SLIDING} layers, so its sliding_window cannot be {quote(window)}"
        )
    return replace(config, sliding_window=window, sliding_layers=layers)


def causal_attention(config: LlamaConfig, layer: int, scale: float) -> ops.CausalAttention:
    return ops.CausalAttention(
        layer=layer,
        heads=config.num_attention_heads,
        head_size=config.head_size,
        scale=scale,
        kv_heads=config.kv_heads,
        window=config.window(layer),
    )


class Mlp(nn.Module):
    def __init__(self, config: LlamaConfig, inner: int) -> None:
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, inner, config.mlp_bias)
        self.up = nn.Linear(config.hidden_size, inner, config.mlp_bias)
        self.activation = ops.Activation(config.hidden_act)
        self.down = nn.Linear(inner, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(self.activation(self.gate(x)) * self.up(x))
        return out


class Block(nn.Module):
    """In a `sparse` one, the MLP is the shared experts', and the chosen experts add to it."""

    def __init__(self, config: LlamaConfig, attention: nn.Module, sparse: bool = False) -> None:
        super().__init__()
        width = config.hidden_size
        heads, size = config.num_attention_heads, config.head_size
        self.attention_norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.qkv = nn.Linear(width, (heads + 2 * config.kv_heads) * size, config.qkv_bias)
        self.query_key_norm = None
        if config.query_key_norm:
            self.query_key_norm = ops.QueryKeyNorm(
                heads=heads, kv_heads=config.kv_heads, head_size=size, eps=config.rms_norm_eps
            )
        self.rotate = Rotate(heads + config.kv_heads, size)
        self.attention = attention
        self.attention_out = nn.Linear(heads * size, width, config.attention_bias)
        self.mlp_norm = nn.RMSNorm(width, config.rms_norm_eps)
        inner = config.moe_intermediate_size
        self.mlp = Mlp(
            config, config.n_shared_experts * inner if sparse else config.intermediate_size
        )
        self.experts = None
        if sparse:
            self.experts = Experts(
                width=width,
                inner=inner,
                count=config.n_routed_experts,
                chosen=config.num_experts_per_tok,
                factor=config.routed_scaling_factor,
            )

    def forward(self, x: Tensor, cos_sin: CosSin) -> Tensor:
        x = x + self.attend(x, cos_sin)
        normed = self.mlp_norm(x)
        change: Tensor = self.mlp(normed)
        if self.experts is not None:
            change = self.experts(normed) + change
        return x + change

    def attend(self, x: Tensor, cos_sin: CosSin) -> Tensor:
        """What attention adds to the residual stream."""
        qkv = self.qkv(self.attention_norm(x))
        if self.query_key_norm is not None:
            qkv = self.query_key_norm(qkv)
        change: Tensor = self.attention_out(self.attention(self.rotate(qkv, cos_sin)))
        return change


class Llama(nn.Module):
    """Called as `Gpt2` is."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.angles = Angles(config.frequencies())
        self.blocks = nn.ModuleList()
        for layer in range(config.num_hidden_layers):
            attention = causal_attention(config, layer, scale=config.head_size**-0.5)
            self.blocks.append(Block(config, attention, sparse=layer in config.sparse_layers))
        self.head = ops.OutputHead(
            config.hidden_size, config.vocab_size, config.rms_norm_eps, rms=True
        )

    def forward(
        self, embeds: Tensor, positions: Tensor, logit_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        cos_sin = self.angles(positions)
        x = embeds
        for block in self.blocks:
            x = block(x, cos_sin)
        outputs: tuple[Tensor, Tensor] = self.head(x, logit_rows)
        return outputs


def body_prefix(keys: Collection[str]) -> str:
    """A checkpoint that was saved without its head has none."""
    return "" if any(key.startswith("layers.") for key in keys) else "model."


def weight_map(config: LlamaConfig, keys: Collection[str]) -> WeightMap:
    base = body_prefix(keys)
    tokens, head = f"{base}embed_tokens.weight", "lm_head.weight"
    if config.tie_word_embeddings:
        tokens = first_present(keys, tokens, head, tokens)
        head = first_present(keys, head, tokens)
    parameters = {
        "tokens.weight": Stored(tokens),
        "head.norm.weight": Stored(f"{base}norm.weight"),
        "head.vocab.weight": Stored(head),
    }
    return WeightMap(parameters | block_weights(config, base), (r".*\.rotary_emb\.inv_freq",))


def _parameter_names(has_bias: bool) -> list[str]:
    return ["weight", "bias"] if has_bias else ["weight"]


def block_weights(config: LlamaConfig, base: str) -> dict[str, Stored]:
    parameters = {}
    shares = config.num_attention_heads, config.kv_heads, config.kv_heads
    for index in range(config.num_hidden_layers):
        ours, theirs = f"blocks.{index}", f"{base}layers.{index}"
        mlp = f"{theirs}.mlp.shared_experts" if index in config.sparse_layers else f"{theirs}.mlp"
        for part in _parameter_names(config.qkv_bias):
            q, k, v = (f"{theirs}.self_attn.{letter}_proj.{part}" for letter in "qkv")
            parameters[f"{ours}.qkv.{part}"] = Stored(q, joined=(k, v), shares=shares)
        for name, key, has_bias in (
            ("attention_norm", f"{theirs}.input_layernorm", False),
            ("attention_out", f"{theirs}.self_attn.o_proj", config.attention_bias),
            ("mlp_norm", f"{theirs}.post_attention_layernorm", False),
            *((f"mlp.{n}", f"{mlp}.{n}_proj", config.mlp_bias) for n in ("gate", "up", "down")),
        ):
            for part in _parameter_names(has_bias):
                parameters[f"{ours}.{name}.{part}"] = Stored(f"{key}.{part}")
        if config.query_key_norm:
            parameters[f"{ours}.query_key_norm.query"] = Stored(f"{theirs}.self_attn.q_norm.weight")
            parameters[f"{ours}.query_key_norm.key"] = Stored(f"{theirs}.self_attn.k_norm.weight")
        if index in config.sparse_layers:
            parameters[f"{ours}.experts.router"] = Stored(f"{theirs}.mlp.gate.weight")
            for name in ("gate_up", "down"):
                first, *others = (
                    f"{theirs}.mlp.experts.{expert}.{matrix}_proj.weight"
                    for expert in range(config.n_routed_experts)
                    for matrix in name.split("_")
                )
                parameters[f"{ours}.experts.{name}"] = Stored(first, joined=tuple(others))
    return parameters


FAMILY = LanguageFamily(
    config_class=LlamaConfig,
    read_config=read,
    not_implemented=not_implemented,
    network=Llama,
    weight_map=weight_map,
    reference_class="LlamaForCausalLM",
    usual_bos_id=1,
    usual_eos_id=2,
)
