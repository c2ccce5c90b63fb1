"""Idefics3 and SmolVLM: a SigLIP tower over an image's tiles, a pixel shuffle, and Llama."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from triptych_contract.errors import TriptychError
from triptych_contract.manifest import VisionSpec
from triptych_contract.pixels import Splitting
from triptych_contract.vision_families import IDEFICS3
from triptych_export.families import connected
from triptych_export.families.base import Source
from triptych_export.gate import streamed
from triptych_export.samples import drawings
from triptych_export.towers import VisionTower, check_image_size, levels_of, open_image_processor
from triptych_export.weights import Network, check_weights
from triptych_models.configs import read_config
from triptych_models.families import clip, connectors, vit
from triptych_models.weight_map import Stored, WeightMap

_USUAL_TOWER = replace(clip.SIGLIP_VISION, hidden_size=1152, num_attention_heads=16, patch_size=32)
_USUAL_IMAGE_TOKEN = 128257
# The processor scales a longer side down again, which rounds in its own way.
_MOST_LONGEST_EDGE = 4096
_RENAMES = {"model.text_model.": "language_model.model.", "lm_head.": "language_model.lm_head."}


@dataclass(frozen=True)
class _Options:
    scale_factor: int = 2


@dataclass(frozen=True, kw_only=True)
class Idefics3Model(connected.ConnectedModel):
    def load_reference(self) -> Any:
        return streamed.load(self.checkpoint, "Idefics3ForConditionalGeneration")

    def sample_images(self) -> list[Image.Image]:
        """Each drawing is about one tile. A square picture would take three times as many."""
        return [drawings.side_by_side()]


def takes(source: Source) -> bool:
    return source.checkpoint.config().get("model_type") == "idefics3"


def open_model(source: Source) -> Idefics3Model:
    checkpoint = source.checkpoint
    config = clip.read_vision_config(_USUAL_TOWER, checkpoint.section("vision"))
    factor = read_config(_Options, checkpoint.config()).scale_factor
    if config.patches_per_side % factor:
        raise TriptychError(
            f"the config's scale_factor, {factor}, does not divide a tile's patches"
        )
    processor = open_image_processor(checkpoint)
    pixels = levels_of(processor, processor.max_image_size["longest_edge"])
    check_image_size(checkpoint, pixels, config.image_size)
    longest_edge = processor.size.longest_edge
    if not (processor.do_resize and longest_edge and longest_edge <= _MOST_LONGEST_EDGE):
        raise TriptychError(
            f"the image processor of {checkpoint.source} is not implemented: it must resize a "
            f"picture to a longest_edge of at most {_MOST_LONGEST_EDGE}"
        )

    language = connected.open_language_side(checkpoint, _RENAMES)
    files = language.network.files
    shuffle = connectors.ShuffleConfig(
        patches_per_side=config.patches_per_side,
        vision_width=config.hidden_size,
        scale_factor=factor,
        language_width=language.spec.width,
    )
    projection = {"linear.weight": Stored("model.connector.modality_projection.proj.weight")}
    with torch.device("meta"):
        tower = Network(vit.Vit(config), _tower_weights(config), files)
        connector = Network(connectors.ShuffleConnector(shuffle), WeightMap(projection), files)
    check_weights(checkpoint.source, [tower, connector, *language.networks])
    vision = VisionSpec(
        family=IDEFICS3.name,
        pixels=pixels,
        rows_per_image=(config.patches_per_side // factor) ** 2,
        query_width=language.spec.width,
        placeholder_id=connected.image_token_id(checkpoint, language, _USUAL_IMAGE_TOKEN),
        splitting=Splitting(longest_edge, by_default=bool(processor.do_image_splitting)),
    )
    return Idefics3Model(
        checkpoint=checkpoint,
        language_model=language,
        tower=VisionTower(checkpoint, tower, pixels, type(processor).__name__),
        connector=connector,
        vision=vision,
    )


def _tower_weights(config: vit.VitConfig) -> WeightMap:
    weights = clip.vision_weights(config).under("model.vision_model.")
    positions = replace(
        weights.parameters["patches.positions"],
        convert=partial(_looked_up, side=config.patches_per_side),
    )
    return replace(weights, parameters={**weights.parameters, "patches.positions": positions})


def _looked_up(table: Tensor, side: int) -> Tensor:
    """transformers finds a patch's position from a fraction, which can round to its neighbour's."""
    fractions = torch.arange(side, dtype=torch.float32) * (1 / torch.tensor(side))
    places = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return table[(places[:, None] * side + places).flatten()][None]
