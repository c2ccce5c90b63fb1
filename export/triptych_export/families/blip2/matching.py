"""A BLIP-2 with heads that match images with texts, and no language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from tokenizers import Tokenizer

from triptych_contract import layout
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import MatchingManifest, MatchingSpec, TextSpec, VisionSpec
from triptych_contract.vision_families import BLIP2
from triptych_export.components import Component, TowerComponent
from triptych_export.families.base import Check, Destination, Source, SourceModel
from triptych_export.families.blip2.checkpoint import (
    has_matching_heads,
    is_blip2,
    read_blip2_config,
)
from triptych_export.families.blip2.matching_gate import MatchingGate
from triptych_export.graph_specs import grid_graph, text_inputs, tower_features
from triptych_export.lowering.description import GraphSpec, Inputs
from triptych_export.poolers.pooler import Body, PoolerOptions
from triptych_export.targets import Target
from triptych_export.tokenizer import open_tokenizer
from triptych_export.towers import VisionTower
from triptych_export.weights import Network, WeightFiles, check_weights
from triptych_models.configs import read_config
from triptych_models.families import matching

_NETWORKS = {
    "image_branch": (matching.ImageBranch, matching.image_branch_weights),
    "text_branch": (matching.TextBranch, matching.text_branch_weights),
    "matcher": (matching.Matcher, matching.matcher_weights),
}


@dataclass(frozen=True, kw_only=True)
class MatchingModel(SourceModel):
    """`networks` has the three graphs after the tower, by name."""

    tower: VisionTower
    config: matching.MatchingConfig
    networks: dict[str, Network[Any]]
    tokenizer: Tokenizer

    def body(self) -> Body:
        return Body(width=self.config.image_text_hidden_size, pooling="cls")

    def language_spec(self) -> TextSpec:
        return TextSpec(
            vocab_size=self.config.vocab_size,
            context_tokens=self.config.max_position_embeddings,
            width=self.config.image_text_hidden_size,
        )

    def vision_spec(self) -> VisionSpec:
        return VisionSpec(
            family=BLIP2.name,
            pixels=self.tower.pixels,
            rows_per_image=self.config.num_query_tokens,
            query_width=self.config.hidden_size,
        )

    def check_pooler(self, name: str, options: PoolerOptions) -> None:
        if options.head or options.matryoshka or options.pooling == "step":
            raise TriptychError(
                f"{name} matches, and takes no --head, --matryoshka or --pooling step"
            )

    def manifest(self, target: Target, **shared: Any) -> MatchingManifest:
        feature_rows, feature_width = self.tower.network.module.patches.positions.shape[1:]
        return MatchingManifest(
            language=self.language_spec(),
            vision=self.vision_spec(),
            matching=MatchingSpec(feature_rows=feature_rows, feature_width=feature_width),
            **shared,
        )

    def components(self, destination: Destination) -> list[Component]:
        repository = destination.repository
        manifest = destination.manifest
        self.tokenizer.save(str(layout.tokenizer_path(repository, manifest)), pretty=False)
        return [TowerComponent(self.tower, self._graphs(), repository, manifest)]

    def checks(self, text: str | None = None, images: Sequence[Image] = ()) -> list[Check]:
        return [MatchingGate(self.tower, self.config, self.tokenizer, text, images)]

    def _graphs(self) -> list[GraphSpec]:
        features = tower_features(self.tower)
        num_queries = self.config.num_query_tokens
        width = self.config.image_text_hidden_size
        inputs: dict[str, Inputs] = {
            "image_branch": {"features": (np.float32, ("lines", *features))},
            "text_branch": text_inputs(),
            "matcher": {**text_inputs("rows"), "features": (np.float32, (1, *features))},
        }
        outputs = {
            "image_branch": ("lines", num_queries, width),
            "text_branch": ("lines", 1, width),
            "matcher": ("lines", num_queries, 2),
        }
        return [
            grid_graph(name, network, inputs[name], outputs[name])
            for name, network in self.networks.items()
        ]


def takes(source: Source) -> bool:
    return is_blip2(source.checkpoint) and has_matching_heads(source.checkpoint)


def open_model(source: Source) -> MatchingModel:
    checkpoint = source.checkpoint
    config = read_blip2_config(checkpoint)
    sizes = read_config(matching.MatchingConfig, config.qformer)
    tokenizer, _ = open_tokenizer(checkpoint)
    files = WeightFiles.in_folder(checkpoint.with_weights())
    tower = config.tower(files)
    with torch.device("meta"):
        networks: dict[str, Network[Any]] = {
            name: Network(module(sizes), weight_map(sizes), files)
            for name, (module, weight_map) in _NETWORKS.items()
        }
    check_weights(checkpoint.source, [tower.network, *networks.values()])
    return MatchingModel(
        checkpoint=checkpoint, tower=tower, config=sizes, networks=networks, tokenizer=tokenizer
    )
