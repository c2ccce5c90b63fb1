"""Reading each kind of image encoder into one form: a tower, a head, and perhaps a text tower."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from tokenizers import Tokenizer

from triptych_contract.errors import TriptychError, quote
from triptych_contract.manifest import TextTowerSpec
from triptych_contract.pixels import Preprocessing
from triptych_export.checkpoint import Checkpoint
from triptych_export.families.image_encoder.siglip_tokenizer import open_siglip_tokenizer
from triptych_export.tokenizer import open_tokenizer
from triptych_export.towers import (
    VisionTower,
    check_image_size,
    open_image_processor,
    square_preprocessing,
)
from triptych_export.weights import Network, WeightFiles, check_weights
from triptych_models.configs import read_config, unusual_option
from triptych_models.families import clip, dinov2, image_head, vit
from triptych_models.weight_map import WeightMap

_TOWER_PREFIX = "vision_model."
# A CLIP config that names this as its end token means the text's highest id.
_LEGACY_END_ID = 2
_USUAL_CLIP_END_ID = 49407


@dataclass(frozen=True, kw_only=True)
class TextSide:
    network: Network[clip.TextTower]
    tokenizer: Tokenizer
    spec: TextTowerSpec


@dataclass(frozen=True, kw_only=True)
class ImageEncoder:
    tower: VisionTower
    head: Network[image_head.ImageHead]
    text: TextSide | None


@dataclass(frozen=True, kw_only=True)
class _Parts:
    tower: vit.VitConfig
    tower_weights: WeightMap
    head: image_head.ImageHeadConfig
    text: TextSide | None = None


def is_image_encoder(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.config().get("model_type")) in _READERS


def open_image_encoder(checkpoint: Checkpoint) -> ImageEncoder:
    option = unusual_option(checkpoint.config(), {"qkv_bias": True, "num_channels": 3})
    if option:
        raise TriptychError(f"an image encoder with {option} is not implemented")
    processor = open_image_processor(checkpoint)
    pixels = square_preprocessing(checkpoint, processor)
    files = WeightFiles.in_folder(checkpoint.with_weights())
    parts = _READERS[checkpoint.config()["model_type"]](checkpoint, files, pixels)
    check_image_size(checkpoint, pixels, parts.tower.image_size)
    head_weights = image_head.weight_map(parts.head, _TOWER_PREFIX)
    with torch.device("meta"):
        tower = Network(vit.Vit(parts.tower), parts.tower_weights, files)
        head = Network(image_head.ImageHead(parts.head), head_weights, files)
    text_networks = [parts.text.network] if parts.text else []
    check_weights(checkpoint.source, [tower, head, *text_networks])
    return ImageEncoder(
        tower=VisionTower(checkpoint, tower, pixels, type(processor).__name__),
        head=head,
        text=parts.text,
    )


def _head(tower: vit.VitConfig, files: WeightFiles) -> image_head.ImageHeadConfig:
    """The class token's vector, and a classifier on it if the checkpoint holds one."""
    classifier = files.entries.get("classifier.weight")
    return image_head.ImageHeadConfig(
        hidden_size=tower.hidden_size,
        num_attention_heads=tower.num_attention_heads,
        intermediate_size=tower.intermediate_size,
        hidden_act=tower.hidden_act,
        layer_norm_eps=tower.layer_norm_eps,
        num_labels=classifier.shape[0] if classifier else 0,
    )


def _read_vit(checkpoint: Checkpoint, files: WeightFiles, pixels: Preprocessing) -> _Parts:
    tower = read_config(vit.VitConfig, checkpoint.config())
    weights = vit.weight_map(tower, files.entries)
    return _Parts(tower=tower, tower_weights=weights, head=_head(tower, files))


def _read_dinov2(checkpoint: Checkpoint, files: WeightFiles, pixels: Preprocessing) -> _Parts:
    """It reads pictures of any size, so the processor's decides."""
    stored = dinov2.read(checkpoint.config())
    tower = replace(stored, image_size=pixels.size)
    weights = dinov2.weight_map(tower, stored.patches_per_side, files.entries)
    head = replace(_head(tower, files), classifies_patches=True)
    return _Parts(tower=tower, tower_weights=weights, head=head)


def _read_clip(checkpoint: Checkpoint, files: WeightFiles, pixels: Preprocessing) -> _Parts:
    tower = clip.read_vision_config(clip.CLIP_VISION, _clip_section(checkpoint, "vision"))
    weights = clip.vision_weights(tower).under(_TOWER_PREFIX)
    head = _head(tower, files)
    head = replace(head, has_norm=True, classifies_vector=False, classifies_patches=True)
    if head.num_labels:
        return _Parts(tower=tower, tower_weights=weights, head=head)
    values = _clip_section(checkpoint, "text")
    projection = {"projection_size": checkpoint.config().get("projection_dim")}
    config = _text_config(clip.CLIP_TEXT, values | projection)
    end_id = values.get("eos_token_id", _USUAL_CLIP_END_ID)
    if type(end_id) is not int:
        raise TriptychError(f"the config's eos_token_id cannot be {quote(end_id)}")
    tokenizer, _ = open_tokenizer(checkpoint)
    text = _text_side(
        config,
        files,
        tokenizer,
        activation="softmax",
        end_id=None if end_id == _LEGACY_END_ID else end_id,
    )
    head = replace(head, projection_size=config.projection_size)
    return _Parts(tower=tower, tower_weights=weights, head=head, text=text)


def _clip_section(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """An early checkpoint has a second copy, which transformers prefers."""
    early = checkpoint.config().get(f"{name}_config_dict")
    return early if isinstance(early, dict) else checkpoint.section(name)


def _read_siglip(checkpoint: Checkpoint, files: WeightFiles, pixels: Preprocessing) -> _Parts:
    tower = clip.read_vision_config(clip.SIGLIP_VISION, checkpoint.section("vision"))
    weights = clip.vision_weights(tower).under(_TOWER_PREFIX)
    head = _head(tower, files)
    head = replace(head, pools_by_attention=True, classifies_vector=False, classifies_patches=True)
    if head.num_labels:
        return _Parts(tower=tower, tower_weights=weights, head=head)
    config = _text_config(clip.SIGLIP_TEXT, checkpoint.section("text"))
    config = replace(config, projection_size=tower.hidden_size)
    tokenizer, pad_id = open_siglip_tokenizer(checkpoint)
    text = _text_side(config, files, tokenizer, activation="sigmoid", pad_id=pad_id)
    return _Parts(tower=tower, tower_weights=weights, head=head, text=text)


def _text_config(usual: clip.TextTowerConfig, values: dict[str, Any]) -> clip.TextTowerConfig:
    given = {key: value for key, value in values.items() if value is not None}
    return read_config(clip.TextTowerConfig, dataclasses.asdict(usual) | given)


def _text_side(
    config: clip.TextTowerConfig,
    files: WeightFiles,
    tokenizer: Tokenizer,
    activation: str,
    pad_id: int | None = None,
    end_id: int | None = None,
) -> TextSide:
    if "logit_scale" not in files.entries:
        raise TriptychError("the checkpoint is missing the weight logit_scale")
    spec = TextTowerSpec(
        vocab_size=config.vocab_size,
        context_tokens=config.max_position_embeddings,
        width=config.projection_size,
        pad_id=pad_id,
        end_id=end_id,
        logit_scale=float(files.read("logit_scale").double().exp().float()),
        logit_bias=float(files.read("logit_bias")) if "logit_bias" in files.entries else 0.0,
        activation=activation,
    )
    with torch.device("meta"):
        network = Network(clip.TextTower(config), clip.text_weights(config), files)
    return TextSide(network=network, tokenizer=tokenizer, spec=spec)


_READERS: dict[str, Callable[[Checkpoint, WeightFiles, Preprocessing], _Parts]] = {
    "vit": _read_vit,
    "dinov2": _read_dinov2,
    "clip": _read_clip,
    "siglip": _read_siglip,
}
