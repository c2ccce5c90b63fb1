"""T5 and Flan-T5, as two networks. The encoder also makes the cross-attention's keys and values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from triptych_contract.errors import TriptychError
from triptych_models.configs import CAUSAL, read_config, unusual_option
from triptych_models.family import DecoderSizes, LanguageFamily, SourceEncoder
from triptych_models.layers import ops
from triptych_models.weight_map import Stored, WeightMap, first_present

_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
_TABLES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"


def not_implemented(values: Mapping[str, Any]) -> str | None:
    option = unusual_option(values, CAUSAL)
    return f"T5 with {option} is not implemented" if option else None


@dataclass(frozen=True)
class T5Config:
    vocab_size: int = 32128
    n_positions: int = 512
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_layers: int = 6
    num_decoder_layers: int = 6
    num_heads: int = 8
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    dense_act_fn: str = "relu"
    is_gated_act: bool = False
    scale_decoder_outputs: bool = True

    @staticmethod
    def read(values: Mapping[str, Any]) -> "T5Config":
        if reason := not_implemented(values):
            raise TriptychError(reason)
        given = {_ALIASES.get(k, k): value for k, value in values.items() if value is not None}
        mlp = str(given.get("feed_forward_proj", "relu"))
        implied = {
            "dense_act_fn": "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-"),
            "is_gated_act": mlp.startswith("gated-"),
            "num_decoder_layers": given.get("num_layers"),
            "scale_decoder_outputs": given.get("tie_word_embeddings"),
        }
        config = read_config(T5Config, implied | given)
        buckets = config.relative_attention_num_buckets
        if not 2 <= buckets // 2 < config.relative_attention_max_distance:
            raise TriptychError(
                "the config's relative_attention_num_buckets must be at least 4, and below twice "
                "its relative_attention_max_distance"
            )
        return config

    def sizes(self) -> DecoderSizes:
        return DecoderSizes(
            vocab_size=self.vocab_size,
            # T5 has no last position, so the context holds a source and an answer of usual size.
            context_tokens=2 * self.n_positions,
            width=self.d_model,
            num_layers=self.num_decoder_layers,
            num_kv_heads=self.num_heads,
            head_size=self.d_kv,
        )

    @property
    def inner(self) -> int:
        return self.num_heads * self.d_kv

    def norm(self) -> nn.RMSNorm:
        return nn.RMSNorm(self.d_model, self.layer_norm_epsilon)

    def bias(self, both_ways: bool) -> ops.RelativeBias:
        return ops.RelativeBias(
            heads=self.num_heads,
            buckets=self.relative_attention_num_buckets,
            reach=self.relative_attention_max_distance,
            both_ways=both_ways,
        )


def _linear(ins: int, outs: int) -> nn.Linear:
    return nn.Linear(ins, outs, bias=False)


class Mlp(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.norm = config.norm()
        self.up = _linear(config.d_model, config.d_ff)
        self.gated = _linear(config.d_model, config.d_ff) if config.is_gated_act else None
        self.activation = ops.Activation(config.dense_act_fn)
        self.down = _linear(config.d_ff, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        inner = self.activation(self.up(normed))
        out: Tensor = x + self.down(inner if self.gated is None else inner * self.gated(normed))
        return out


class EncoderBlock(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.attention_norm = config.norm()
        self.q, self.k, self.v = (_linear(config.d_model, config.inner) for _ in range(3))
        self.attention = ops.Attention(config.num_heads, config.d_kv, scale=1.0)
        self.attention_out = _linear(config.inner, config.d_model)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        mixed = self.attention(self.q(normed), self.k(normed), self.v(normed), bias)
        out: Tensor = self.mlp(x + self.attention_out(mixed))
        return out


class T5Encoder(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.relative = config.bias(both_ways=True)
        self.blocks = nn.ModuleList(EncoderBlock(config) for _ in range(config.num_layers))
        self.norm = config.norm()
        self.cross = nn.ModuleList(
            _linear(config.d_model, 2 * config.inner) for _ in range(config.num_decoder_layers)
        )
        self.join = ops.Join(axis=2)

    def forward(self, embeds: Tensor, distances: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """embeds [batch, tokens, width] -> hidden states like them, and the decoder's `source`."""
        bias = self.relative(distances) + mask
        x = embeds
        for block in self.blocks:
            x = block(x, bias)
        hidden = self.norm(x)
        return hidden, self.join(*(layer(hidden) for layer in self.cross))


class DecoderBlock(nn.Module):
    def __init__(self, config: T5Config, index: int) -> None:
        super().__init__()
        self.attention_norm = config.norm()
        self.qkv = _linear(config.d_model, 3 * config.inner)
        self.attention = ops.CausalAttention(index, config.num_heads, config.d_kv, scale=1.0)
        self.attention_out = _linear(config.inner, config.d_model)
        self.cross_norm = config.norm()
        self.cross_query = _linear(config.d_model, config.inner)
        self.cross = ops.CrossAttention(index, config.num_heads, config.d_kv, scale=1.0)
        self.cross_out = _linear(config.inner, config.d_model)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, bias: Tensor, source_mask: Tensor, source: Tensor) -> Tensor:
        x = x + self.attention_out(self.attention(self.qkv(self.attention_norm(x)), bias))
        mixed = self.cross(self.cross_query(self.cross_norm(x)), source_mask, source)
        out: Tensor = self.mlp(x + self.cross_out(mixed))
        return out


class T5Decoder(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.d_model)
        self.relative = config.bias(both_ways=False)
        self.blocks = nn.ModuleList(
            DecoderBlock(config, index) for index in range(config.num_decoder_layers)
        )
        self.head = ops.OutputHead(
            config.d_model, config.vocab_size, config.layer_norm_epsilon, rms=True
        )

    def forward(
        self,
        embeds: Tensor,
        logit_rows: Tensor,
        distances: Tensor,
        own_mask: Tensor,
        source_mask: Tensor,
        source: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The masks part a sequence's cached tokens into the decoder's own and the source's."""
        bias = self.relative(distances) + own_mask
        x = embeds
        for block in self.blocks:
            x = block(x, bias, source_mask, source)
        outputs: tuple[Tensor, Tensor] = self.head(x, logit_rows)
        return outputs


def encoder_weights(config: T5Config) -> WeightMap:
    places = {"relative": f"encoder.{_BIAS}", "norm": "encoder.final_layer_norm.weight"}
    for index in range(config.num_layers):
        ours, theirs = f"blocks.{index}", f"encoder.block.{index}.layer"
        places[f"{ours}.attention_norm"] = f"{theirs}.0.layer_norm.weight"
        for name, letter in (("q", "q"), ("k", "k"), ("v", "v"), ("attention_out", "o")):
            places[f"{ours}.{name}"] = f"{theirs}.0.SelfAttention.{letter}.weight"
        places |= _mlp(config, f"{ours}.mlp", f"{theirs}.1")
    parameters = {f"{name}.weight": Stored(key) for name, key in places.items()}
    for index in range(config.num_decoder_layers):
        k, v = (f"decoder.block.{index}.layer.1.EncDecAttention.{one}.weight" for one in "kv")
        parameters[f"cross.{index}.weight"] = Stored(k, joined=(v,))
    return WeightMap(parameters)


def decoder_weights(config: T5Config, keys: Collection[str]) -> WeightMap:
    tokens = first_present(keys, "shared.weight", *_TABLES, "shared.weight")
    places = {
        "tokens": tokens,
        "relative": f"decoder.{_BIAS}",
        "head.norm": "decoder.final_layer_norm.weight",
    }
    # transformers 5 says that every head is tied, so the file decides.
    factor = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
    head = Stored(first_present(keys, "lm_head.weight", tokens), factor=factor)
    parameters = {"head.vocab.weight": head}
    for index in range(config.num_decoder_layers):
        ours, theirs = f"blocks.{index}", f"decoder.block.{index}.layer"
        q, k, v = (f"{theirs}.0.SelfAttention.{letter}.weight" for letter in "qkv")
        parameters[f"{ours}.qkv.weight"] = Stored(q, joined=(k, v))
        places[f"{ours}.attention_norm"] = f"{theirs}.0.layer_norm.weight"
        places[f"{ours}.attention_out"] = f"{theirs}.0.SelfAttention.o.weight"
        places[f"{ours}.cross_norm"] = f"{theirs}.1.layer_norm.weight"
        places[f"{ours}.cross_query"] = f"{theirs}.1.EncDecAttention.q.weight"
        places[f"{ours}.cross_out"] = f"{theirs}.1.EncDecAttention.o.weight"
        places |= _mlp(config, f"{ours}.mlp", f"{theirs}.2")
    parameters |= {f"{name}.weight": Stored(key) for name, key in places.items()}
    copies = r"(en|de)coder\.embed_tokens\.weight"
    never_read = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
    return WeightMap(parameters, ignored=(copies, never_read))


def _mlp(config: T5Config, ours: str, theirs: str) -> dict[str, str]:
    ups = {"up": "wi_0", "gated": "wi_1"} if config.is_gated_act else {"up": "wi"}
    layers = {**ups, "down": "wo"}
    places = {f"{ours}.{name}": f"{theirs}.DenseReluDense.{k}.weight" for name, k in layers.items()}
    return {**places, f"{ours}.norm": f"{theirs}.layer_norm.weight"}


FAMILY = LanguageFamily(
    config_class=T5Config,
    read_config=T5Config.read,
    not_implemented=not_implemented,
    network=T5Decoder,
    weight_map=decoder_weights,
    reference_class="T5ForConditionalGeneration",
    usual_eos_id=1,
    source_encoder=SourceEncoder(network=T5Encoder, weight_map=encoder_weights),
)
