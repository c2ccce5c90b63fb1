"""BLIP-2's Q-Former (the query branch) and its projection into the language model."""

from dataclasses import dataclass

from torch import Tensor, nn

from triptych_models.configs import head_size
from triptych_models.layers.ops import Activation, Attention, LearnedRows
from triptych_models.weight_map import Stored, WeightMap, layer


@dataclass(frozen=True)
class QFormerConfig:
    num_query_tokens: int = 32
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    cross_attention_frequency: int = 2
    encoder_hidden_size: int = 1408
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12

    def reads_image(self, index: int) -> bool:
        return index % self.cross_attention_frequency == 0


class AttentionLayer(nn.Module):
    def __init__(self, config: QFormerConfig, source_width: int) -> None:
        super().__init__()
        width = config.hidden_size
        heads = config.num_attention_heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(source_width, width)
        self.value = nn.Linear(source_width, width)
        self.attention = Attention(heads, head_size(width, heads))
        self.out = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)

    def forward(self, x: Tensor, source: Tensor, mask: Tensor | None = None) -> Tensor:
        mixed = self.attention(self.query(x), self.key(source), self.value(source), mask)
        normed: Tensor = self.norm(x + self.out(mixed))
        return normed


class Mlp(nn.Module):
    def __init__(self, config: QFormerConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.hidden_size, config.intermediate_size)
        self.activation = Activation(config.hidden_act)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def mlp(self, x: Tensor) -> Tensor:
        normed: Tensor = self.norm(x + self.down(self.activation(self.up(x))))
        return normed


class Block(Mlp):
    def __init__(self, config: QFormerConfig, index: int) -> None:
        super().__init__(config)
        self.among_queries = AttentionLayer(config, config.hidden_size)
        self.to_image = (
            AttentionLayer(config, config.encoder_hidden_size)
            if config.reads_image(index)
            else None
        )

    def forward(self, x: Tensor, features: Tensor) -> Tensor:
        return self.look(self.among_queries(x, x), features)

    def look(self, x: Tensor, features: Tensor) -> Tensor:
        """What follows self-attention."""
        return self.mlp(x if self.to_image is None else self.to_image(x, features))


class QFormer(nn.Module):
    def __init__(self, config: QFormerConfig) -> None:
        super().__init__()
        self.config = config
        self.queries = LearnedRows(config.num_query_tokens, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.blocks = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))

    def forward(self, features: Tensor) -> Tensor:
        """[images, tokens, vision width] -> [images, queries, width]."""
        x: Tensor = self.norm(self.queries(features))
        for block in self.blocks:
            x = block(x, features)
        return x


class Projection(nn.Module):
    def __init__(self, config: QFormerConfig, language_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(config.hidden_size, language_width)

    def forward(self, queries: Tensor) -> Tensor:
        """[images, queries, width] -> [images, queries, language width]."""
        rows: Tensor = self.linear(queries)
        return rows


def weight_map(config: QFormerConfig) -> WeightMap:
    """The keys are those of transformers' `Blip2ForConditionalGeneration`."""
    parameters = {"queries.weight": Stored("query_tokens"), **layer("norm", "qformer.layernorm")}
    for index in range(config.num_hidden_layers):
        ours, theirs = f"blocks.{index}", f"qformer.encoder.layer.{index}"
        parameters |= attention_weights(f"{ours}.among_queries", f"{theirs}.attention")
        if config.reads_image(index):
            parameters |= attention_weights(f"{ours}.to_image", f"{theirs}.crossattention")
        parameters |= mlp_weights(ours, theirs, "_query")
    return WeightMap(parameters)


def mlp_weights(ours: str, theirs: str, branch: str) -> dict[str, Stored]:
    return {
        **layer(f"{ours}.up", f"{theirs}.intermediate{branch}.dense"),
        **layer(f"{ours}.down", f"{theirs}.output{branch}.dense"),
        **layer(f"{ours}.norm", f"{theirs}.output{branch}.LayerNorm"),
    }


def attention_weights(ours: str, theirs: str) -> dict[str, Stored]:
    parameters = layer(f"{ours}.out", f"{theirs}.output.dense")
    parameters |= layer(f"{ours}.norm", f"{theirs}.output.LayerNorm")
    for part in ("query", "key", "value"):
        parameters |= layer(f"{ours}.{part}", f"{theirs}.attention.{part}")
    return parameters


PROJECTION_WEIGHTS = WeightMap(layer("linear", "language_projection"))
