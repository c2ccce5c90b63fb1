"""Llama's block, which is also Qwen2's, DeepSeek's and DeepEncoder V2's; and a decoder of them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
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

_ROPE_KEYS = ("rope_theta", "factor", "low_freq_factor", "high_freq_factor")
_TRAINED_CONTEXT = "original_max_position_embeddings"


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
        if not (low := self.low_freq_factor):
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
        ("rope_type", kind, ("default", "linear", "llama3")),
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
    keys = {"default": _ROPE_KEYS[:1], "linear": _ROPE_KEYS[:2]}.get(kind)
    given = {k: v for k, v in values.items() if k not in (*_ROPE_KEYS[1:], "sparse_layers")}
    given |= {key: rope[key] for key in keys or (*_ROPE_KEYS, _TRAINED_CONTEXT) if key in rope}
    given["qkv_bias"] = given.get("attention_bias")
    config = read_config(LlamaConfig, given)
    if config.num_attention_heads % config.kv_heads or config.head_size % 2:
        raise TriptychError(
            f"the config's {config.num_attention_heads} heads of {config.head_size} must be of "
            f"even size, and divide among its {config.kv_heads} num_key_value_heads"
        )
    return config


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
        width, heads, size = config.hidden_size, config.num_attention_heads, config.head_size
        self.attention_norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.qkv = nn.Linear(width, (heads + 2 * config.kv_heads) * size, config.qkv_bias)
        self.rotate = Rotate(heads + config.kv_heads, size)
        self.attention = attention
        self.attention_out = nn.Linear(heads * size, width, config.attention_bias)
        self.mlp_norm = nn.RMSNorm(width, config.rms_norm_eps)
        inner = config.moe_intermediate_size
        self.mlp = Mlp(
            config, config.n_shared_experts * inner if sparse else config.intermediate_size
        )
        choice = config.n_routed_experts, config.num_experts_per_tok, config.routed_scaling_factor
        self.experts = Experts(width, inner, *choice) if sparse else None

    def forward(self, x: Tensor, cos_sin: CosSin) -> Tensor:
        mixed = self.attention(self.rotate(self.qkv(self.attention_norm(x)), cos_sin))
        x = x + self.attention_out(mixed)
        change = self.mlp(normed := self.mlp_norm(x))
        out: Tensor = x + (change if self.experts is None else self.experts(normed) + change)
        return out


class Llama(nn.Module):
    """Called as `Gpt2` is."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        sizes = config.num_attention_heads, config.head_size, config.head_size**-0.5
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.angles = Angles(config.frequencies())
        self.blocks = nn.ModuleList(
            Block(
                config, ops.CausalAttention(n, *sizes, config.kv_heads), n in config.sparse_layers
            )
            for n in range(config.num_hidden_layers)
        )
        self.head = ops.OutputHead(
            config.hidden_size, config.vocab_size, config.rms_norm_eps, rms=True
        )

    def forward(
        self, embeds: Tensor, positions: Tensor, logit_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, cos_sin = embeds, self.angles(positions)
        for block in self.blocks:
            x = block(x, cos_sin)
        outputs: tuple[Tensor, Tensor] = self.head(x, logit_rows)
        return outputs


def weight_map(config: LlamaConfig, keys: Collection[str]) -> WeightMap:
    base = "" if any(key.startswith("layers.") for key in keys) else "model."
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


def block_weights(config: LlamaConfig, base: str) -> dict[str, Stored]:
    parameters, shares = {}, (config.num_attention_heads, config.kv_heads, config.kv_heads)
    for index in range(config.num_hidden_layers):
        ours, theirs = f"blocks.{index}", f"{base}layers.{index}"
        mlp = f"{theirs}.mlp" + ".shared_experts" * (index in config.sparse_layers)
        for part in ("weight", "bias")[: 1 + config.qkv_bias]:
            q, k, v = (f"{theirs}.self_attn.{letter}_proj.{part}" for letter in "qkv")
            parameters[f"{ours}.qkv.{part}"] = Stored(q, joined=(k, v), shares=shares)
        for name, key, has_bias in (
            ("attention_norm", f"{theirs}.input_layernorm", False),
            ("attention_out", f"{theirs}.self_attn.o_proj", config.attention_bias),
            ("mlp_norm", f"{theirs}.post_attention_layernorm", False),
            *((f"mlp.{n}", f"{mlp}.{n}_proj", config.mlp_bias) for n in ("gate", "up", "down")),
        ):
            for part in ("weight", "bias")[: 1 + has_bias]:
                parameters[f"{ours}.{name}.{part}"] = Stored(f"{key}.{part}")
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
    model_type="llama",
    config_class=LlamaConfig,
    read_config=read,
    not_implemented=not_implemented,
    network=Llama,
    weight_map=weight_map,
    reference_class="LlamaForCausalLM",
    usual_bos_id=1,
    usual_eos_id=2,
)
