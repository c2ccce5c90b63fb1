"""GPT-2."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from triptych_contract.errors import TriptychError
from triptych_models.configs import CAUSAL, head_size, read_config, unusual_option
from triptych_models.family import DecoderSizes, LanguageFamily
from triptych_models.layers.ops import Activation, CausalAttention, OutputHead
from triptych_models.weight_map import Stored, WeightMap, first_present, layer

_NOT_IMPLEMENTED = (
    "add_cross_attention",
    "scale_attn_by_inverse_layer_idx",
    "reorder_and_upcast_attn",
    "pruned_heads",
)
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def not_implemented(values: Mapping[str, Any]) -> str | None:
    option = unusual_option(values, CAUSAL)
    return f"GPT-2 with {option} is not implemented" if option else None


@dataclass(frozen=True)
class Gpt2Config:
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    tie_word_embeddings: bool = True

    def sizes(self) -> DecoderSizes:
        return DecoderSizes(
            vocab_size=self.vocab_size,
            context_tokens=self.n_positions,
            width=self.n_embd,
            num_layers=self.n_layer,
            num_kv_heads=self.n_head,
            head_size=head_size(self.n_embd, self.n_head),
        )

    @staticmethod
    def read(values: Mapping[str, Any]) -> "Gpt2Config":
        for option in _NOT_IMPLEMENTED:
            if values.get(option):
                raise TriptychError(f"GPT-2 with {option} is not implemented")
        if reason := not_implemented(values):
            raise TriptychError(reason)
        renamed = {name: values[alias] for alias, name in _ALIASES.items() if alias in values}
        return read_config(Gpt2Config, {**values, **renamed})


class Block(nn.Module):
    def __init__(self, config: Gpt2Config, index: int) -> None:
        super().__init__()
        width = config.n_embd
        inner = config.n_inner or 4 * width
        size = head_size(width, config.n_head)
        scale = size**-0.5 if config.scale_attn_weights else 1.0
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention = CausalAttention(index, config.n_head, size, scale)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.up = nn.Linear(width, inner)
        self.activation = Activation(config.activation_function)
        self.down = nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention_out(self.attention(self.qkv(self.attention_norm(x))))
        out: Tensor = x + self.down(self.activation(self.up(self.mlp_norm(x))))
        return out


class Gpt2(nn.Module):
    """The caller looks tokens up in `tokens`, so that it can put image rows among them."""

    def __init__(self, config: Gpt2Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.n_embd)
        self.positions = nn.Embedding(config.n_positions, config.n_embd)
        self.blocks = nn.ModuleList(Block(config, index) for index in range(config.n_layer))
        self.head = OutputHead(config.n_embd, config.vocab_size, config.layer_norm_epsilon)

    def forward(
        self, embeds: Tensor, positions: Tensor, logit_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """embeds [tokens, width], positions [tokens] -> hidden like embeds, logits [n, vocab]."""
        x = embeds + self.positions(positions)
        for block in self.blocks:
            x = block(x)
        outputs: tuple[Tensor, Tensor] = self.head(x, logit_rows)
        return outputs


def weight_map(config: Gpt2Config, keys: Collection[str]) -> WeightMap:
    base = "transformer." if any(key.startswith("transformer.") for key in keys) else ""
    tokens, head = f"{base}wte.weight", "lm_head.weight"
    if config.tie_word_embeddings:
        tokens = first_present(keys, tokens, head, tokens)
        head = first_present(keys, head, tokens)
    parameters = {
        "tokens.weight": Stored(tokens),
        "positions.weight": Stored(f"{base}wpe.weight"),
        "head.vocab.weight": Stored(head),
        **layer("head.norm", f"{base}ln_f"),
    }
    for index in range(config.n_layer):
        ours, theirs = f"blocks.{index}", f"{base}h.{index}"
        parameters |= layer(f"{ours}.attention_norm", f"{theirs}.ln_1")
        parameters |= layer(f"{ours}.qkv", f"{theirs}.attn.c_attn", transposed=True)
        parameters |= layer(f"{ours}.attention_out", f"{theirs}.attn.c_proj", transposed=True)
        parameters |= layer(f"{ours}.mlp_norm", f"{theirs}.ln_2")
        parameters |= layer(f"{ours}.up", f"{theirs}.mlp.c_fc", transposed=True)
        parameters |= layer(f"{ours}.down", f"{theirs}.mlp.c_proj", transposed=True)
    stale_masks = r".*\.attn\.(masked_)?bias"
    return WeightMap(parameters, ignored=(stale_masks, r"multiple_choice_head\..*"))


FAMILY = LanguageFamily(
    config_class=Gpt2Config,
    read_config=Gpt2Config.read,
    not_implemented=not_implemented,
    network=Gpt2,
    weight_map=weight_map,
    reference_class="GPT2LMHeadModel",
    streams_reference=False,
    usual_bos_id=50256,
    usual_eos_id=50256,
)
