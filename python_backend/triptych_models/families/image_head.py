"""From a tower's features to one row for an image: its vector, and then any classifier's logits."""

from dataclasses import dataclass

from torch import Tensor, nn

from triptych_models.configs import head_size
from triptych_models.layers import ops
from triptych_models.weight_map import Stored, WeightMap, layer, part_of_layer


@dataclass(frozen=True, kw_only=True)
class ImageHeadConfig:
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    hidden_act: str
    layer_norm_eps: float
    # Whether a learned query attends to the patches. If not, the vector is the class token's.
    pools_by_attention: bool = False
    has_norm: bool = False
    projection_size: int | None = None
    num_labels: int = 0
    # The classifier reads the vector, the mean of the patches, or the two side by side.
    classifies_vector: bool = True
    classifies_patches: bool = False

    @property
    def width(self) -> int:
        return self.projection_size or self.hidden_size


class _AttentionPool(nn.Module):
    def __init__(self, config: ImageHeadConfig) -> None:
        super().__init__()
        width = config.hidden_size
        heads = config.num_attention_heads
        self.probe = ops.LearnedRows(1, width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.attention = ops.Attention(heads, head_size(width, heads))
        self.out = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.up = nn.Linear(width, config.intermediate_size)
        self.activation = ops.Activation(config.hidden_act)
        self.down = nn.Linear(config.intermediate_size, width)

    def forward(self, features: Tensor) -> Tensor:
        query = self.query(self.probe(features))
        x = self.out(self.attention(query, self.key(features), self.value(features)))
        out: Tensor = x + self.down(self.activation(self.up(self.norm(x))))
        return out


class ImageHead(nn.Module):
    def __init__(self, config: ImageHeadConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.pool = _AttentionPool(config) if config.pools_by_attention else ops.Rows(0, 1)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps) if config.has_norm else None
        self.projection = None
        if config.projection_size:
            self.projection = nn.Linear(width, config.projection_size, bias=False)
        self.patches = ops.Rows(0 if config.pools_by_attention else 1)
        self.mean = ops.MeanRow()
        self.join = ops.Join(axis=2)
        self.classifier = None
        if config.num_labels:
            num_parts = int(config.classifies_vector) + int(config.classifies_patches)
            self.classifier = nn.Linear(num_parts * width, config.num_labels)

    def forward(self, features: Tensor) -> Tensor:
        """[images, tokens, width] -> [images, 1, the vector's width + labels]."""
        vector: Tensor = self.pool(features)
        if self.norm is not None:
            vector = self.norm(vector)
        if self.projection is not None:
            vector = self.projection(vector)
        if self.classifier is None:
            return vector
        parts = [vector] if self.config.classifies_vector else []
        if self.config.classifies_patches:
            parts.append(self.mean(self.patches(features)))
        row: Tensor = self.join(vector, self.classifier(self.join(*parts)))
        return row


def weight_map(config: ImageHeadConfig, tower_prefix: str) -> WeightMap:
    parameters: dict[str, Stored] = {}
    if config.pools_by_attention:
        head = f"{tower_prefix}head"
        parameters["pool.probe.weight"] = Stored(f"{head}.probe")
        joined = f"{head}.attention.in_proj_weight", f"{head}.attention.in_proj_bias"
        for place, name in enumerate(("query", "key", "value")):
            parameters |= part_of_layer(
                f"pool.{name}", joined, place=place, count=3, rows=config.hidden_size
            )
        parameters |= layer("pool.out", f"{head}.attention.out_proj")
        parameters |= layer("pool.norm", f"{head}.layernorm")
        parameters |= layer("pool.up", f"{head}.mlp.fc1")
        parameters |= layer("pool.down", f"{head}.mlp.fc2")
    if config.has_norm:
        parameters |= layer("norm", f"{tower_prefix}post_layernorm")
    if config.projection_size:
        parameters["projection.weight"] = Stored("visual_projection.weight")
    if config.num_labels:
        parameters |= layer("classifier", "classifier")
    return WeightMap(parameters)
