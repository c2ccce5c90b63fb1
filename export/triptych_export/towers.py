"""The two checkpoints that a bridge lies between, checked and ready to export or train against."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Resampling

from triptych_contract.errors import TriptychError, quote
from triptych_contract.pixels import Preprocessing
from triptych_export.checkpoint import Checkpoint
from triptych_export.language_models import LanguageModel, open_alone
from triptych_export.weights import Network, WeightFiles, check_weights
from triptych_models.configs import read_config
from triptych_models.families import vit

_VIT_PROCESSOR = {"size": 224, "resample": Resampling.BILINEAR, "image_mean": 0.5, "image_std": 0.5}


@dataclass(frozen=True)
class VisionTower:
    checkpoint: Checkpoint
    network: Network[vit.Vit]
    pixels: Preprocessing
    # The image processor of transformers that the gate compares our pixels with.
    processor_class: str


def open_language_model(checkpoint: Checkpoint) -> LanguageModel:
    checkpoint.config("gpt2")
    return open_alone(checkpoint)


def open_vision_tower(checkpoint: Checkpoint) -> VisionTower:
    config = read_config(vit.VitConfig, checkpoint.config("vit"))
    files = WeightFiles.in_folder(checkpoint.with_weights())
    with torch.device("meta"):
        network = Network(vit.Vit(config), vit.weight_map(config, files.entries), files)
    check_weights(checkpoint.source, [network])
    return VisionTower(
        checkpoint=checkpoint,
        network=network,
        pixels=read_preprocessing(checkpoint, config.image_size, _VIT_PROCESSOR),
        processor_class="ViTImageProcessorPil",
    )


def read_preprocessing(
    checkpoint: Checkpoint, image_size: int, usual: Mapping[str, Any]
) -> Preprocessing:
    """`usual` has the defaults of the checkpoint's processor class."""
    values = {**usual, **{k: v for k, v in checkpoint.image_processor().items() if v is not None}}
    size = values["size"]
    if size not in (image_size, {"height": image_size, "width": image_size}):
        raise TriptychError(
            f"{checkpoint.source}: the preprocessor's size, {quote(size)}, is not the model's "
            f"{image_size} x {image_size}"
        )
    if values.get("do_center_crop"):
        raise TriptychError(f"{checkpoint.source}: do_center_crop is not implemented")

    def per_channel(key: str, neutral: float) -> list[float]:
        value = values[key] if values.get("do_normalize", True) else neutral
        return value if isinstance(value, list) else [value] * 3

    return Preprocessing(
        size=image_size,
        resample=int(values["resample"]),
        rescale=values.get("rescale_factor", 1 / 255) if values.get("do_rescale", True) else 1.0,
        mean=per_channel("image_mean", 0.0),
        std=per_channel("image_std", 1.0),
    )
