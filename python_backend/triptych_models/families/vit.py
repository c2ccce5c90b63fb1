"""A vision transformer that gives every token's features. Most families' towers are one."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor, nn

from triptych_models.configs import head_size
from triptych_models.layers.ops import Activation, Attention, Patches
from triptych_models.weight_map import Stored, WeightMap, layer, part_of_layer


@dataclass(frozen=True)
class VitConfig:
    image_size: int = 224
    patch_size: int = 16
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    # No checkpoint's config has the rest. Its family sets them.
    has_class_token: bool = True
    has_patch_bias: bool = True
    has_first_norm: bool = False
    has_last_norm: bool = True
    has_gated_mlp: bool = False

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size


# What a BLIP-2 config means where it is silent.
VIT_G = VitConfig(
    image_size=224,
    patch_size=14,
    hidden_size=1408,
    num_hidden_layers=39,
    num_attention_heads=16,
    intermediate_size=6144,
    layer_norm_eps=1e-6,
)


class Block(nn.Module):
    def __init__(self, config: VitConfig) -> None:
        super().__init__()
        width = config.hidden_size
        heads = config.num_attention_heads
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.attention = Attention(heads, head_size(width, heads))
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.up = nn.Linear(width, config.intermediate_size)
        self.gate = nn.Linear(width, config.intermediate_size) if config.has_gated_mlp else None
        self.activation = Activation(config.hidden_act)
        self.down = nn.Linear(config.intermediate_size, width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        normed = self.attention_norm(x)
        mixed = self.attention(self.query(normed), self.key(normed), self.value(normed), mask)
        x = x + self.attention_out(mixed)
        normed = self.mlp_norm(x)
        if self.gate is None:
            inner = self.activation(self.up(normed))
        else:
            inner = self.activation(self.gate(normed)) * self.up(normed)
        out: Tensor = x + self.down(inner)
        return out


class Vit(nn.Module):
    def __init__(self, config: VitConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        eps = config.layer_norm_eps
        self.patches = Patches(
            image_size=config.image_size,
            patch_size=config.patch_size,
            width=width,
            class_token=config.has_class_token,
            bias=config.has_patch_bias,
        )
        self.first_norm = nn.LayerNorm(width, eps) if config.has_first_norm else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(width, eps) if config.has_last_norm else None

    def forward(self, pixel_values: Tensor) -> Tensor:
        """[images, 3, size, size] -> [images, tokens, width]."""
        x = self.patches(pixel_values)
        if self.first_norm is not None:
            x = self.first_norm(x)
        for block in self.blocks:
            x = block(x)
        features: Tensor = x if self.norm is None else self.norm(x)
        return features


def blip2_weight_map(config: VitConfig) -> WeightMap:
    parameters = {
        "patches.class_token": Stored("embeddings.class_embedding"),
        "patches.positions": Stored("embeddings.position_embedding"),
        **layer("patches.conv", "embeddings.patch_embedding"),
        **layer("norm", "post_layernorm"),
    }
    width = config.hidden_size
    for index in range(config.num_hidden_layers):
        ours, theirs = f"blocks.{index}", f"encoder.layers.{index}"
        keys = f"{theirs}.self_attn.qkv.weight", f"{theirs}.self_attn.qkv.bias"
        for place, name in enumerate(("query", "key", "value")):
            parameters |= part_of_layer(f"{ours}.{name}", keys, place=place, count=3, rows=width)
        parameters |= layer(f"{ours}.attention_norm", f"{theirs}.layer_norm1")
        parameters |= layer(f"{ours}.attention_out", f"{theirs}.self_attn.projection")
        parameters |= layer(f"{ours}.mlp_norm", f"{theirs}.layer_norm2")
        parameters |= layer(f"{ours}.up", f"{theirs}.mlp.fc1")
        parameters |= layer(f"{ours}.down", f"{theirs}.mlp.fc2")
    return WeightMap(parameters).under("vision_model.")


def weight_map(config: VitConfig, keys: Collection[str]) -> WeightMap:
    """For a checkpoint of model type `vit`, with or without its classifier."""
    base = "vit." if any(key.startswith("vit.") for key in keys) else ""
    parameters = {
        "patches.class_token": Stored(f"{base}embeddings.cls_token"),
        "patches.positions": Stored(f"{base}embeddings.position_embeddings"),
        **layer("patches.conv", f"{base}embeddings.patch_embeddings.projection"),
        **layer("norm", f"{base}layernorm"),
    }
    for index in range(config.num_hidden_layers):
        ours, theirs = f"blocks.{index}", f"{base}encoder.layer.{index}"
        for part in ("query", "key", "value"):
            parameters |= layer(f"{ours}.{part}", f"{theirs}.attention.attention.{part}")
        parameters |= layer(f"{ours}.attention_norm", f"{theirs}.layernorm_before")
        parameters |= layer(f"{ours}.attention_out", f"{theirs}.attention.output.dense")
        parameters |= layer(f"{ours}.mlp_norm", f"{theirs}.layernorm_after")
        parameters |= layer(f"{ours}.up", f"{theirs}.intermediate.dense")
        parameters |= layer(f"{ours}.down", f"{theirs}.output.dense")
    return WeightMap(parameters, ignored=(r"classifier\..*", r"(vit\.)?pooler\..*"))
