"""A vision tower, a Q-Former and a language model, as the published captioners have them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from triptych_backend.arrays import strings
from triptych_contract.errors import quote
from triptych_contract.manifest import Manifest, VisionSpec
from triptych_contract.vision_families import BLIP2
from triptych_export.bridge.stored import Bridge
from triptych_export.components import TowerComponent, VisionSide
from triptych_export.families.base import Destination, Source
from triptych_export.families.blip2 import reference
from triptych_export.families.blip2.checkpoint import is_blip2, placeholder_id, read_blip2_config
from triptych_export.families.generating import GeneratingModel
from triptych_export.gate import streamed
from triptych_export.gate.checks import VisionReference
from triptych_export.gate.prompts import TEXTS, PromptCase, picture_file
from triptych_export.gate.running import in_groups
from triptych_export.graph_specs import image_graph, tower_features
from triptych_export.language_models import open_within
from triptych_export.progress import track
from triptych_export.quantization.calibration import calibrate
from triptych_export.samples import drawings
from triptych_export.weights import Network, check_weights
from triptych_models.configs import read_config
from triptych_models.families import qformer

# What a text_config means if it names no model_type.
USUAL_LANGUAGE_MODEL = {"model_type": "opt"}


class BridgeComponent(TowerComponent):
    def __init__(self, bridge: Bridge, repository: Path, manifest: Manifest) -> None:
        self._bridge = bridge
        queries = bridge.qformer.module.queries.weight.shape[1:]
        image_embeds = queries[0], bridge.language_model.spec.width
        graphs = [
            image_graph("qformer", bridge.qformer, tower_features(bridge.tower), queries),
            image_graph("projection", bridge.projection, queries, image_embeds),
        ]
        super().__init__(bridge.tower, graphs, repository, manifest)

    def calibration_embeds(self) -> Tensor:
        _, rows = self._calibration
        for network in (self._bridge.qformer, self._bridge.projection):
            _, rows = calibrate(network, rows)
        return rows


@dataclass(frozen=True, kw_only=True)
class BridgedModel(GeneratingModel):
    """What a published captioner and a bridge that was trained here have in common."""

    bridge: Bridge

    def vision_spec(self) -> VisionSpec:
        config = self.bridge.qformer.module.config
        return VisionSpec(
            family=BLIP2.name,
            pixels=self.bridge.tower.pixels,
            rows_per_image=config.num_query_tokens,
            query_width=config.hidden_size,
            placeholder_id=placeholder_id(self.checkpoint),
        )

    def vision_side(self, destination: Destination) -> VisionSide:
        return BridgeComponent(self.bridge, destination.repository, destination.manifest)

    def vision_reference(self) -> VisionReference:
        return VisionReference(
            sample_images=lambda: [draw() for draw in drawings.JUDGED],
            image_embeds=self.reference_image_embeds,
        )

    def reference_image_embeds(self, model: Any, images: Sequence[Image.Image]) -> list[Tensor]:
        """`model` is a `Blip2ForConditionalGeneration`."""
        image_embeds: list[Tensor] = []
        for group in track(in_groups(images), "Running the reference vision encoder"):
            image_embeds += reference.image_rows(model, reference.pixel_values(self.bridge, group))
        return image_embeds


@dataclass(frozen=True, kw_only=True)
class CaptioningModel(BridgedModel):
    def load_reference(self) -> Any:
        return streamed.load(self.checkpoint, "Blip2ForConditionalGeneration")

    def prompt_cases(
        self, manifest: Manifest, load_options: dict[str, Any]
    ) -> Iterator[PromptCase]:
        yield from super().prompt_cases(manifest, load_options)
        yield from picture_cases(self.vision_spec(), load_options)


def picture_cases(vision: VisionSpec, load_options: dict[str, Any]) -> Iterator[PromptCase]:
    """The processor's placeholders come first, where the server puts the image's tokens."""
    placeholders = [vision.placeholder_id] * vision.rows_per_image
    processor: Any = transformers.AutoProcessor.from_pretrained(**load_options)
    for text in ("", *TEXTS):
        (ids,) = processor(Image.new("RGB", (32, 32)), text)["input_ids"]
        if ids[: len(placeholders)] == placeholders:
            ids = ids[len(placeholders) :]
        request = {"image": strings([picture_file(32, 32)]), "text_input": strings([text])}
        yield PromptCase(f"a picture with {quote(text)}", request, ids)


def takes(source: Source) -> bool:
    return is_blip2(source.checkpoint)


def open_model(source: Source) -> CaptioningModel:
    checkpoint = source.checkpoint
    config = read_blip2_config(checkpoint)
    sizes = read_config(qformer.QFormerConfig, config.qformer)
    language = open_within(checkpoint, USUAL_LANGUAGE_MODEL | config.text, "language_model.")
    files = language.network.files
    with torch.device("meta"):
        projection = qformer.Projection(sizes, language.spec.width)
        bridge = Bridge(
            folder=checkpoint.folder,
            tower=config.tower(files),
            qformer=Network(qformer.QFormer(sizes), qformer.weight_map(sizes), files),
            projection=Network(projection, qformer.PROJECTION_WEIGHTS, files),
            language_model=language,
        )
    check_weights(
        checkpoint.source,
        [bridge.tower.network, bridge.qformer, bridge.projection, *language.networks],
    )
    return CaptioningModel(checkpoint=checkpoint, language_model=language, bridge=bridge)
