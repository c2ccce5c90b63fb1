"""CLIP's and SigLIP's towers, which differ in a few options and share their weights' names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from triptych_models.configs import read_config
from triptych_models.families import vit
from triptych_models.weight_map import Stored, WeightMap, layer

_POSITION_IDS = r"embeddings\.position_ids"

# What a config means where it is silent.
CLIP_VISION = vit.VitConfig(
    patch_size=32,
    hidden_act="quick_gelu",
    layer_norm_eps=1e-5,
    has_patch_bias=False,
    has_first_norm=True,
    # Only the class token goes through the last norm, so the head has it.
    has_last_norm=False,
)
SIGLIP_VISION = vit.VitConfig(
    hidden_act="gelu_pytorch_tanh", layer_norm_eps=1e-6, has_class_token=False
)


@dataclass(frozen=True, kw_only=True)
class TextTowerConfig:
    vocab_size: int
    max_position_embeddings: int
    hidden_size: int
    num_hidden_layers: int = 12
    num_attention_heads: int
    intermediate_size: int
    hidden_act: str
    layer_norm_eps: float
    projection_size: int
    has_projection_bias: bool


CLIP_TEXT = TextTowerConfig(
    vocab_size=49408,
    max_position_embeddings=77,
    hidden_size=512,
    num_attention_heads=8,
    intermediate_size=2048,
    hidden_act="quick_gelu",
    layer_norm_eps=1e-5,
    projection_size=512,
    has_projection_bias=False,
)
SIGLIP_TEXT = TextTowerConfig(
    vocab_size=32000,
    max_position_embeddings=64,
    hidden_size=768,
    num_attention_heads=12,
    intermediate_size=3072,
    hidden_act="gelu_pytorch_tanh",
    layer_norm_eps=1e-6,
    projection_size=768,
    has_projection_bias=True,
)


class TextTower(nn.Module):
    def __init__(self, config: TextTowerConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        block = read_config(vit.VitConfig, dataclasses.asdict(config))
        self.ids = nn.Embedding(config.vocab_size, width)
        self.positions = nn.Embedding(config.max_position_embeddings, width)
        self.blocks = nn.ModuleList(vit.Block(block) for _ in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.projection = nn.Linear(width, config.projection_size, config.has_projection_bias)

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        """ids [batch, tokens] -> a vector for each token. The caller knows which is the text's."""
        x = self.ids(ids) + self.positions(positions)
        for block in self.blocks:
            x = block(x, mask)
        vectors: Tensor = self.projection(self.norm(x))
        return vectors


def read_vision_config(usual: vit.VitConfig, values: Mapping[str, Any]) -> vit.VitConfig:
    return read_config(vit.VitConfig, {**dataclasses.asdict(usual), **values})


def vision_weights(config: vit.VitConfig) -> WeightMap:
    """The keys that follow `vision_model.`."""
    width = config.hidden_size
    num_tokens = int(config.has_class_token) + config.patches_per_side**2
    parameters = {
        "patches.conv.weight": Stored("embeddings.patch_embedding.weight"),
        "patches.positions": Stored(
            "embeddings.position_embedding.weight",
            shape=(num_tokens, width),
            convert=lambda table: table[None],
        ),
        **_block_weights(config.num_hidden_layers),
    }
    if config.has_patch_bias:
        parameters["patches.conv.bias"] = Stored("embeddings.patch_embedding.bias")
    if config.has_class_token:
        parameters["patches.class_token"] = Stored(
            "embeddings.class_embedding", shape=(width,), convert=lambda row: row[None, None]
        )
    if config.has_first_norm:
        parameters |= layer("first_norm", "pre_layrnorm")  # So transformers spells it.
    if config.has_last_norm:
        parameters |= layer("norm", "post_layernorm")
    return WeightMap(parameters, ignored=(_POSITION_IDS,))


def text_weights(config: TextTowerConfig) -> WeightMap:
    parameters = {
        "ids.weight": Stored("embeddings.token_embedding.weight"),
        "positions.weight": Stored("embeddings.position_embedding.weight"),
        **_block_weights(config.num_hidden_layers),
        **layer("norm", "final_layer_norm"),
    }
    body = WeightMap(parameters, ignored=(_POSITION_IDS,)).under("text_model.")
    projection = {"projection.weight": Stored("text_projection.weight")}
    if config.has_projection_bias:
        projection = layer("projection", "text_model.head")
    return WeightMap({**body.parameters, **projection}, (*body.ignored, "logit_(scale|bias)"))


def _block_weights(num_layers: int) -> dict[str, Stored]:
    names = {
        "attention_norm": "layer_norm1",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "attention_out": "self_attn.out_proj",
        "mlp_norm": "layer_norm2",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
    }
    parameters: dict[str, Stored] = {}
    for index in range(num_layers):
        for ours, theirs in names.items():
            parameters |= layer(f"blocks.{index}.{ours}", f"encoder.layers.{index}.{theirs}")
    return parameters
