"""A vision tower and its preprocessing, and the two checkpoints that a bridge lies between."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Resampling

from triptych_contract.errors import TriptychError, quote
from triptych_contract.pixels import CentreCrop, Preprocessing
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


def open_image_processor(checkpoint: Checkpoint) -> Any:
    """transformers' own, on Pillow. It knows each class's defaults and older forms of a size."""
    try:
        with checkpoint.for_transformers() as folder:
            return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    except Exception as error:  # transformers has no one base class for its failures.
        raise TriptychError(
            f"cannot load the image processor of {checkpoint.source}: {error}"
        ) from error


def levels_of(processor: Any, size: int) -> Preprocessing:
    """For squares of this size, however the processor makes them."""

    def per_channel(value: Any, neutral: float) -> list[float]:
        levels = np.broadcast_to(value if processor.do_normalize else neutral, 3)
        return list(map(float, levels))

    return Preprocessing(
        size=size,
        resample=int(processor.resample),
        rescale=processor.rescale_factor if processor.do_rescale else 1.0,
        mean=per_channel(processor.image_mean, 0.0),
        std=per_channel(processor.image_std, 1.0),
    )


def square_preprocessing(checkpoint: Checkpoint, processor: Any) -> Preprocessing:
    """Of a processor that makes one square of every picture."""
    size = processor.size
    is_square = size.height is not None and size.height == size.width
    crop = processor.crop_size if processor.do_center_crop else None
    if processor.do_resize and not processor.do_pad:
        if is_square and not crop:
            return levels_of(processor, size.height)
        edge = size.height if is_square else size.shortest_edge
        if crop and edge and not size.longest_edge and edge >= crop.height == crop.width:
            centre = CentreCrop(edge=edge, keeps_shape=not is_square)
            return replace(levels_of(processor, crop.height), crop=centre)
    raise TriptychError(
        f"the image processor of {checkpoint.source} is not implemented: it must resize a picture "
        "to a square, or resize it and crop a square from its centre, and must not pad it"
    )


def check_image_size(checkpoint: Checkpoint, pixels: Preprocessing, image_size: int) -> None:
    if pixels.size != image_size:
        raise TriptychError(
            f"{checkpoint.source}: the preprocessor's size, {pixels.size}, is not the model's "
            f"{image_size} x {image_size}"
        )
