"""DeepEncoder V2's second half, the causal flow, and its projection into the language model."""

from dataclasses import dataclass

from torch import Tensor, nn

from triptych_contract.errors import TriptychError
from triptych_models.families import llama
from triptych_models.layers import ops
from triptych_models.layers.rotary import Angles
from triptych_models.weight_map import Stored, WeightMap, layer

# The counts of image tokens that there are queries for, and those queries' names.
_QUERIES = {144: "query_768", 256: "query_1024"}


@dataclass(frozen=True)
class FlowConfig(llama.LlamaConfig):
    num_queries: int = 256


class Flow(nn.Module):
    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.config = config
        count = config.num_queries
        if count not in _QUERIES:
            raise TriptychError(
                f"these sizes give {count} image tokens, and DeepEncoder V2 has queries only for "
                "144 (a 768-pixel tile) and 256 (the 1024-pixel view)"
            )
        self.queries = ops.LearnedRows(count, config.hidden_size)
        self.join = ops.Join(1)
        self.of_queries = ops.Rows(count)
        self.angles = Angles(config.frequencies(), 2 * count)
        # It has no weights, so all blocks share it and its mask.
        attention = ops.FlowAttention(
            heads=config.num_attention_heads,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            count=count,
        )
        self.blocks = nn.ModuleList(
            llama.Block(config, attention) for _ in range(config.num_hidden_layers)
        )
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, features: Tensor) -> Tensor:
        """[images, tokens, width] -> the queries' outputs, in the same shape."""
        x = self.join(features, self.queries(features))
        cos_sin = self.angles()
        for block in self.blocks:
            x = block(x, cos_sin)
        queries: Tensor = self.norm(self.of_queries(x))
        return queries


class PageProjection(nn.Module):
    def __init__(self, width: int, language_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, language_width)
        self.separator = ops.LearnedRows(1, language_width)
        self.join = ops.Join(1)

    def forward(self, queries: Tensor) -> Tensor:
        """[pages, tokens, width] -> [pages, tokens + 1, language width], the separator last."""
        rows: Tensor = self.join(self.linear(queries), self.separator(queries))
        return rows


def _as_rows(key: str, *shape: int) -> Stored:
    return Stored(key, shape=shape, convert=lambda tensor: tensor.view(1, -1, shape[-1]))


def weight_map(config: FlowConfig) -> WeightMap:
    count = config.num_queries
    parameters = {
        "queries.weight": _as_rows(f"{_QUERIES[count]}.weight", count, config.hidden_size),
        "norm.weight": Stored("model.model.norm.weight"),
        **llama.block_weights(config, "model.model."),
    }
    return WeightMap(parameters).under("model.qwen2_model.")


def projection_weights(language_width: int) -> WeightMap:
    separator = _as_rows("model.view_seperator", language_width)  # So spelled.
    return WeightMap({"separator.weight": separator, **layer("linear", "model.projector.layers")})
