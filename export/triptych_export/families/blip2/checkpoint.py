"""What the published BLIP-2 checkpoints share: the config's layout, and the vision tower."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Resampling

from triptych_contract.errors import TriptychError, quote
from triptych_contract.pixels import Preprocessing
from triptych_export.checkpoint import Checkpoint
from triptych_export.towers import VisionTower, read_preprocessing
from triptych_export.weights import Network, WeightFiles
from triptych_models.configs import read_config
from triptych_models.families import vit

_MODEL_TYPE = "blip-2"
_PROCESSOR = {
    "resample": Resampling.BICUBIC,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass(frozen=True, kw_only=True)
class Blip2Config:
    """`qformer` and `text` have the values of the Q-Former's config and the language model's."""

    checkpoint: Checkpoint
    tower_module: vit.Vit
    pixels: Preprocessing
    qformer: dict[str, Any]
    text: dict[str, Any]

    def tower(self, files: WeightFiles) -> VisionTower:
        weight_map = vit.blip2_weight_map(self.tower_module.config)
        return VisionTower(
            checkpoint=self.checkpoint,
            network=Network(self.tower_module, weight_map, files),
            pixels=self.pixels,
            processor_class="BlipImageProcessorPil",
        )


def is_blip2(checkpoint: Checkpoint) -> bool:
    return checkpoint.config().get("model_type") == _MODEL_TYPE


def has_matching_heads(checkpoint: Checkpoint) -> bool:
    values = checkpoint.config()
    names = " ".join(map(str, values.get("architectures") or []))
    if names:
        return "Retrieval" in names
    return bool(checkpoint.section("qformer").get("use_qformer_text_input"))


def placeholder_id(checkpoint: Checkpoint) -> int | None:
    """The old layout has none."""
    values = checkpoint.config()
    found = values.get("image_token_index", values.get("image_token_id"))
    return found if type(found) is int else None


def read_blip2_config(checkpoint: Checkpoint) -> Blip2Config:
    """Whatever the config alone shows to be wrong is refused before any weight is fetched."""
    values = checkpoint.config()
    vision = checkpoint.section("vision")
    qformer = checkpoint.section("qformer")
    text = checkpoint.section("text")
    for network, given, key, usual in (
        ("a Q-Former", qformer, "position_embedding_type", "absolute"),
        ("a vision tower", vision, "qkv_bias", True),
    ):
        if given.get(key, usual) != usual:
            raise TriptychError(f"{network} with {key} {quote(given[key])} is not implemented")
    tower_config = read_config(vit.VitConfig, dataclasses.asdict(vit.VIT_G) | vision)
    side = tower_config.image_size
    pixels = read_preprocessing(checkpoint, side, {**_PROCESSOR, "size": side})
    qformer |= {key: values.get(key) for key in ("num_query_tokens", "image_text_hidden_size")}
    qformer["encoder_hidden_size"] = tower_config.hidden_size
    with torch.device("meta"):
        tower_module = vit.Vit(tower_config)
    return Blip2Config(
        checkpoint=checkpoint, tower_module=tower_module, pixels=pixels, qformer=qformer, text=text
    )
