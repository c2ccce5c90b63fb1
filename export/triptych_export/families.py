"""A checkpoint of a known family, checked and ready to export or to train against."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from tokenizers import Tokenizer

from triptych_contract.errors import TriptychError, quote
from triptych_contract.pixels import PixelRecipe
from triptych_export.checkpoint import Checkpoint
from triptych_export.poolers.classifier import HEAD_KEYS, head_task
from triptych_export.poolers.sentence_folder import apply_lower_case
from triptych_export.tokenizer import open_tokenizer, stated_length
from triptych_export.weights import Network, WeightFiles, check_weights
from triptych_models import gpt2, vit
from triptych_models.configs import read_config

_GPT2_END_OF_TEXT = 50256
_BILINEAR = 2


@dataclass(frozen=True)
class LanguageModel:
    checkpoint: Checkpoint
    network: Network[gpt2.Gpt2]
    tokenizer: Tokenizer
    bos_id: int | None
    eos_ids: list[int]
    max_tokens: int | None = None  # A sentence-transformers folder's own limit.


@dataclass(frozen=True)
class VisionTower:
    checkpoint: Checkpoint
    network: Network[vit.Vit]
    pixels: PixelRecipe


def open_language_model(checkpoint: Checkpoint) -> LanguageModel:
    values = checkpoint.config("gpt2")
    config = gpt2.Gpt2Config.read(values)
    if classifies := bool(head_task(values)):
        config = replace(config, tie_word_embeddings=True)  # It has no vocabulary head of its own.
    files = WeightFiles.in_folder(checkpoint.with_weights())
    weight_map = gpt2.weight_map(config, files.entries)
    if classifies:  # The pooler reads these.
        weight_map = replace(weight_map, ignored=(*weight_map.ignored, HEAD_KEYS))
    with torch.device("meta"):
        network = Network(gpt2.Gpt2(config), weight_map, files)
    check_weights(checkpoint.source, [network])
    tokenizer, theirs = open_tokenizer(checkpoint)
    apply_lower_case(checkpoint, tokenizer)

    def ids(*found: Any) -> list[int]:
        flat = [one for some in found for one in (some if isinstance(some, list) else [some])]
        return list(dict.fromkeys(i for i in flat if type(i) is int and 0 <= i < config.vocab_size))

    # Fine-tunes name their end token in any one of the three files.
    generation = checkpoint.json("generation_config.json")
    eos_ids = ids(
        generation.get("eos_token_id"),
        values.get("eos_token_id", _GPT2_END_OF_TEXT),
        theirs.eos_token_id,
    )
    bos_ids = ids(values.get("bos_token_id", _GPT2_END_OF_TEXT), generation.get("bos_token_id"))
    most = stated_length(theirs) if checkpoint.modules() else None
    return LanguageModel(checkpoint, network, tokenizer, next(iter(bos_ids), None), eos_ids, most)


def open_vision_tower(checkpoint: Checkpoint) -> VisionTower:
    config = read_config(vit.VitConfig, checkpoint.config("vit"))
    files = WeightFiles.in_folder(checkpoint.with_weights())
    with torch.device("meta"):
        network = Network(vit.Vit(config), vit.weight_map(config, files.entries), files)
    check_weights(checkpoint.source, [network])
    return VisionTower(checkpoint, network, _pixel_recipe(checkpoint, config.image_size))


def _pixel_recipe(checkpoint: Checkpoint, image_size: int) -> PixelRecipe:
    values = checkpoint.json("preprocessor_config.json")
    size = values.get("size", 224)
    if size not in (image_size, {"height": image_size, "width": image_size}):
        raise TriptychError(
            f"{checkpoint.source}: the preprocessor's size, {quote(size)}, is not the model's "
            f"{image_size} x {image_size}"
        )
    if values.get("do_center_crop"):
        raise TriptychError(f"{checkpoint.source}: do_center_crop is not implemented")

    def per_channel(key: str, neutral: float) -> list[float]:
        value = values.get(key, 0.5) if values.get("do_normalize", True) else neutral
        return value if isinstance(value, list) else [value] * 3

    return PixelRecipe(
        size=image_size,
        resample=values.get("resample", _BILINEAR),
        rescale=values.get("rescale_factor", 1 / 255) if values.get("do_rescale", True) else 1.0,
        mean=per_channel("image_mean", 0.0),
        std=per_channel("image_std", 1.0),
    )
