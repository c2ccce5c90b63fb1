"""BLIP-2 in transformers, for the gate. Nothing here uses our networks or weight maps."""

import dataclasses
import re
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from triptych_export.bridge.stored import WEIGHTS, Bridge
from triptych_export.towers import VisionTower
from triptych_export.weights import WeightFiles

_VIT_TO_BLIP2 = {
    "embeddings.cls_token": "embeddings.class_embedding",
    "embeddings.position_embeddings": "embeddings.position_embedding",
    "embeddings.patch_embeddings.projection": "embeddings.patch_embedding",
    "encoder.layer.": "encoder.layers.",
    "attention.output.dense": "self_attn.projection",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "layer_norm1",
    "layernorm_after": "layer_norm2",
    "layernorm.": "post_layernorm.",
}


def blip2(bridge: Bridge, language: Any, image_token_id: int = 0) -> Any:
    """`image_token_id` marks the image's place in a prompt: pick one that the text never has."""
    qformer = dataclasses.asdict(bridge.qformer.module.config)
    config = transformers.Blip2Config(
        vision_config=dataclasses.asdict(bridge.tower.network.module.config),
        num_query_tokens=qformer.pop("num_query_tokens"),
        qformer_config=qformer,
        text_config=language.config,
        image_token_index=image_token_id,
    )
    with torch.device("meta"):
        model: Any = transformers.Blip2ForConditionalGeneration(config)
    state = {key: value.float() for key, value in load_file(bridge.folder / WEIGHTS).items()}
    state |= _vision_state(bridge.tower.network.files)
    model.language_model = None
    model.load_state_dict(state, assign=True)
    model.language_model = language
    return model.eval()


def pixel_values(bridge: Bridge, images: list[Image.Image]) -> torch.Tensor:
    return tower_pixels(bridge.tower, images)


def tower_pixels(tower: VisionTower, images: list[Image.Image]) -> torch.Tensor:
    processor: Any = getattr(transformers, tower.processor_class).from_dict(
        {"size": tower.pixels.size, **tower.checkpoint.image_processor()}
    )
    pixels: torch.Tensor = processor(images, return_tensors="pt")["pixel_values"]
    return pixels


def image_rows(model: Any, pixels: torch.Tensor) -> torch.Tensor:
    rows: torch.Tensor = model.get_image_features(pixels, return_dict=True).pooler_output
    return rows


def _vision_state(files: WeightFiles) -> dict[str, torch.Tensor]:
    """A ViT's weights under BLIP-2's names, with each query, key and value as one matrix."""
    state = {}
    for key in files.entries:
        name = key.removeprefix("vit.")
        if re.match(r"classifier\.|pooler\.|.*\.attention\.(key|value)\.", name):
            continue
        if ".query." in name:
            keys = [key.replace("query", kind) for kind in ("query", "key", "value")]
            tensor = torch.cat([files.read(one) for one in keys])
            name = name.replace("attention.attention.query", "self_attn.qkv")
        else:
            tensor = files.read(key)
        for old, new in _VIT_TO_BLIP2.items():
            name = name.replace(old, new)
        state[f"vision_model.{name}"] = tensor
    return state
