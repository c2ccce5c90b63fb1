"""A checkpoint in the layout of the published BLIP-2 models, for generation or for matching."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Resampling
from tokenizers import Tokenizer

from triptych_contract.errors import TriptychError, quote
from triptych_export.bridge.stored import Bridge
from triptych_export.checkpoint import Checkpoint
from triptych_export.families.language_models import open_within
from triptych_export.families.towers import VisionTower, pixel_recipe
from triptych_export.tokenizer import open_tokenizer
from triptych_export.weights import Network, WeightFiles, check_weights
from triptych_models.configs import read_config
from triptych_models.families import matching, qformer, vit

MODEL_TYPE = "blip-2"
_PROCESSOR = {
    "resample": Resampling.BICUBIC,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass(frozen=True)
class Matching:
    """`networks` has the three graphs after the tower, by name."""

    tower: VisionTower
    config: matching.MatchingConfig
    networks: dict[str, Network[Any]]
    tokenizer: Tokenizer


def placeholder_id(checkpoint: Checkpoint) -> int | None:
    """The old layout has none."""
    values = checkpoint.config()
    found = values.get("image_token_index", values.get("image_token_id"))
    return found if type(found) is int else None


def open_blip2(checkpoint: Checkpoint) -> Bridge | Matching:
    """Whatever the config alone shows to be wrong is refused before any weight is fetched."""
    values = checkpoint.config(MODEL_TYPE)
    vision, queries, text = (_part(values, name) for name in ("vision", "qformer", "text"))
    for part, given, key, usual in (
        ("a Q-Former", queries, "position_embedding_type", "absolute"),
        ("a vision tower", vision, "qkv_bias", True),
    ):
        if given.get(key, usual) != usual:
            raise TriptychError(f"{part} with {key} {quote(given[key])} is not implemented")
    tower_config = read_config(vit.VitConfig, dataclasses.asdict(vit.VIT_G) | vision)
    side = tower_config.image_size
    pixels = pixel_recipe(checkpoint, side, {**_PROCESSOR, "size": side})
    queries |= {key: values.get(key) for key in ("num_query_tokens", "image_text_hidden_size")}
    queries["encoder_hidden_size"] = tower_config.hidden_size
    with torch.device("meta"):
        module = vit.Vit(tower_config)

    def tower(files: WeightFiles) -> VisionTower:
        network = Network(module, vit.blip2_weight_map(tower_config), files)
        return VisionTower(checkpoint, network, pixels)

    names = " ".join(map(str, values.get("architectures") or []))
    if "Retrieval" in names or (queries.get("use_qformer_text_input") and not names):
        sizes = read_config(matching.MatchingConfig, queries)
        tokenizer, _ = open_tokenizer(checkpoint)
        files = WeightFiles.in_folder(checkpoint.with_weights())
        found = Matching(tower(files), sizes, _matching_networks(sizes, files), tokenizer)
        check_weights(checkpoint.source, [found.tower.network, *found.networks.values()])
        return found

    config = read_config(qformer.QFormerConfig, queries)
    language = open_within(checkpoint, {"model_type": "opt", **text}, "language_model.")
    files, width = language.network.files, language.spec.width
    with torch.device("meta"):
        between = (
            Network(qformer.QFormer(config), qformer.weight_map(config), files),
            Network(qformer.Projection(config, width), qformer.PROJECTION_WEIGHTS, files),
        )
    bridge = Bridge(checkpoint.folder, tower(files), *between, language)
    check_weights(checkpoint.source, [bridge.tower.network, *between, *language.networks])
    return bridge


def _part(values: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(part := values.get(f"{name}_config") or {}, dict):
        raise TriptychError(f"the config's {name}_config cannot be {quote(part)}")
    return {key: value for key, value in part.items() if value is not None}


def _matching_networks(
    config: matching.MatchingConfig, files: WeightFiles
) -> dict[str, Network[Any]]:
    kinds = {
        "image_branch": (matching.ImageBranch, matching.image_branch_weights),
        "text_branch": (matching.TextBranch, matching.text_branch_weights),
        "matcher": (matching.Matcher, matching.matcher_weights),
    }
    with torch.device("meta"):
        return {
            name: Network(module(config), weights(config), files)
            for name, (module, weights) in kinds.items()
        }
