"""LLaVA 1.5: most of a CLIP tower, an MLP on each patch, and a language model."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image

from triptych_contract.errors import TriptychError, quote
from triptych_contract.manifest import VisionSpec
from triptych_contract.vision_families import LLAVA
from triptych_export.checkpoint import Checkpoint
from triptych_export.families import connected
from triptych_export.families.base import Source
from triptych_export.gate import streamed
from triptych_export.samples import drawings
from triptych_export.towers import (
    VisionTower,
    check_image_size,
    open_image_processor,
    square_preprocessing,
)
from triptych_export.weights import Network, check_weights
from triptych_models.configs import read_config
from triptych_models.families import clip, connectors, vit
from triptych_models.weight_map import Stored, WeightMap

_TOWERS = {"clip_vision_model": clip.CLIP_VISION, "siglip_vision_model": clip.SIGLIP_VISION}
# What a config with no vision_config means: CLIP's ViT-L/14 at 336 pixels.
_USUAL_TOWER = {
    "hidden_size": 1024,
    "image_size": 336,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
    "patch_size": 14,
}
_USUAL_IMAGE_TOKEN = 32000
# From each layout in which transformers has saved these weights, to one.
_RENAMES = {
    "language_model.model.": "language_model.model.",
    "language_model.lm_head.": "language_model.lm_head.",
    "language_model.": "language_model.model.",
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.multi_modal_projector.": "multi_modal_projector.",
    "model.vision_tower.vision_model.": "vision_tower.",
    "model.vision_tower.": "vision_tower.",
    "vision_tower.vision_model.": "vision_tower.",
}


@dataclass(frozen=True)
class _Options:
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = True
    vision_feature_select_strategy: str = "default"


@dataclass(frozen=True, kw_only=True)
class LlavaModel(connected.ConnectedModel):
    def load_reference(self) -> Any:
        return streamed.load(self.checkpoint, "LlavaForConditionalGeneration", _RENAMES)

    def sample_images(self) -> list[Image.Image]:
        """One is wide, so that the crop is judged too."""
        return [drawings.stop_sign(), drawings.side_by_side()]


def takes(source: Source) -> bool:
    return source.checkpoint.config().get("model_type") == "llava"


def open_model(source: Source) -> LlavaModel:
    checkpoint = source.checkpoint
    config = _tower_config(checkpoint)
    options = read_config(_Options, checkpoint.config())
    processor = open_image_processor(checkpoint)
    pixels = square_preprocessing(checkpoint, processor)
    check_image_size(checkpoint, pixels, config.image_size)

    language = connected.open_language_side(checkpoint, _RENAMES)
    files = language.network.files
    mlp = connectors.MlpConfig(
        vision_width=config.hidden_size,
        language_width=language.spec.width,
        first_token=int(options.vision_feature_select_strategy == "default"),
        activation=options.projector_hidden_act,
        bias=options.multimodal_projector_bias,
    )
    with torch.device("meta"):
        tower = Network(vit.Vit(config), _tower_weights(config), files)
        connector = Network(connectors.MlpConnector(mlp), _connector_weights(mlp), files)
    check_weights(checkpoint.source, [tower, connector, *language.networks])
    vision = VisionSpec(
        family=LLAVA.name,
        pixels=pixels,
        rows_per_image=tower.module.patches.positions.shape[1] - mlp.first_token,
        query_width=language.spec.width,
        placeholder_id=connected.image_token_id(checkpoint, language, _USUAL_IMAGE_TOKEN),
    )
    return LlavaModel(
        checkpoint=checkpoint,
        language_model=language,
        tower=VisionTower(checkpoint, tower, pixels, type(processor).__name__),
        connector=connector,
        vision=vision,
    )


def _tower_config(checkpoint: Checkpoint) -> vit.VitConfig:
    """With only the blocks up to the one whose output is read."""
    values = checkpoint.section("vision") or _USUAL_TOWER
    kind = values.get("model_type", "clip_vision_model")
    usual = _TOWERS.get(kind) if isinstance(kind, str) else None
    if not usual:
        raise TriptychError(
            f"LLaVA with a tower of type {quote(kind)} is not implemented; "
            f"these are: {', '.join(_TOWERS)}"
        )
    config = clip.read_vision_config(usual, values)
    # Of the hidden states, of which the first is the blocks' input.
    index = checkpoint.config().get("vision_feature_layer", -2)
    if type(index) is not int or not 0 < abs(index) <= config.num_hidden_layers:
        raise TriptychError(f"LLaVA with vision_feature_layer {quote(index)} is not implemented")
    num_blocks = index % (config.num_hidden_layers + 1)
    return replace(config, num_hidden_layers=num_blocks, has_last_norm=False)


def _tower_weights(config: vit.VitConfig) -> WeightMap:
    weights = clip.vision_weights(config)
    after_those_read = (r"encoder\.layers\..*", r"post_layernorm\..*", r"head\..*")
    return replace(weights, ignored=weights.ignored + after_those_read).under("vision_tower.")


def _connector_weights(config: connectors.MlpConfig) -> WeightMap:
    parameters = {
        f"{ours}.{part}": Stored(f"multi_modal_projector.{theirs}.{part}")
        for ours, theirs in (("up", "linear_1"), ("out", "linear_2"))
        for part in (("weight", "bias") if config.bias else ("weight",))
    }
    return WeightMap(parameters)
