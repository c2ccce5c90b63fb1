"""transformers' own models, holding a source's weights. Nothing here uses our networks or maps."""

import dataclasses
import re
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from triptych_export.bridge.stored import WEIGHTS, Bridge
from triptych_export.checkpoint import Checkpoint
from triptych_export.families import blip2 as blip2_family
from triptych_export.families.language_models import entry_for
from triptych_export.families.towers import VisionTower
from triptych_export.gate import streamed
from triptych_export.poolers.classifier import head_task
from triptych_export.weights import WeightFiles

transformers.utils.logging.disable_progress_bar()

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


def language_model(checkpoint: Checkpoint) -> Any:
    """Options that say how to call the model, rather than what it computes, are overruled."""
    family = entry_for(checkpoint, checkpoint.config()).family
    tied: Any = {"tie_word_embeddings": True} if head_task(checkpoint.json("config.json")) else {}
    try:
        with checkpoint.for_transformers() as folder:
            return getattr(transformers, family.reference_class).from_pretrained(
                folder,
                dtype=torch.float32,
                attn_implementation="sdpa",
                return_dict=True,
                output_attentions=False,
                generation_config=transformers.GenerationConfig(),
                **tied,
            )
    except Exception as error:  # transformers has no one base class for its failures.
        raise streamed.cannot_load(checkpoint, error) from error


def whole_model(checkpoint: Checkpoint) -> Any:
    """For a checkpoint that generates."""
    values = checkpoint.config()
    if values["model_type"] == blip2_family.MODEL_TYPE:
        return streamed.load(checkpoint, "Blip2ForConditionalGeneration")
    family = entry_for(checkpoint, values).family
    if family.streams_reference:
        return streamed.load(checkpoint, family.reference_class)
    return language_model(checkpoint)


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
    is_vit = tower.checkpoint.config()["model_type"] == "vit"
    kind = transformers.ViTImageProcessorPil if is_vit else transformers.BlipImageProcessorPil
    processor: Any = kind.from_dict(
        {"size": tower.pixels.size, **tower.checkpoint.image_processor()}
    )
    pixels: torch.Tensor = processor(images, return_tensors="pt")["pixel_values"]
    return pixels


def image_rows(model: Any, pixels: torch.Tensor) -> torch.Tensor:
    rows: torch.Tensor = model.get_image_features(pixels, return_dict=True).pooler_output
    return rows


def page_rows(model: Any, checkpoint: Checkpoint, image: Image.Image) -> torch.Tensor:
    side = model.config.vision_config.sam_config.image_size
    usual = {"size": {"height": side, "width": side}, "tile_size": side * 3 // 4}
    processor = transformers.DeepseekOcr2ImageProcessorPil.from_dict(
        usual | checkpoint.image_processor()
    )
    (rows,) = model.get_image_features(**processor([image], return_tensors="pt")).pooler_output
    assert isinstance(rows, torch.Tensor)
    return rows


def _vision_state(files: WeightFiles) -> dict[str, torch.Tensor]:
    state = {}
    for key in files.entries:
        name = key.removeprefix("vit.")
        if re.match(r"classifier\.|pooler\.|.*\.attention\.(key|value)\.", name):
            continue
        if ".query." in name:
            parts = [files.read(key.replace("query", part)) for part in ("query", "key", "value")]
            name, tensor = (
                name.replace("attention.attention.query", "self_attn.qkv"),
                torch.cat(parts),
            )
        else:
            tensor = files.read(key)
        for old, new in _VIT_TO_BLIP2.items():
            name = name.replace(old, new)
        state[f"vision_model.{name}"] = tensor
    return state
