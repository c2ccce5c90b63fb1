"""An image encoder as export and the gate see it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL.Image import Image

from triptych_contract import layout
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import ImageEncoderManifest, Manifest, TextTowerSpec, VisionSpec
from triptych_contract.quantization import limits_for
from triptych_contract.vision_families import IMAGE_ENCODER
from triptych_export.components import Component, TowerComponent
from triptych_export.families.base import Check, Destination, Source, SourceModel
from triptych_export.families.image_encoder.gate import ImageEncoderGate
from triptych_export.families.image_encoder.opening import (
    ImageEncoder,
    is_image_encoder,
    open_image_encoder,
)
from triptych_export.gate.prompts import PromptCase, text_cases
from triptych_export.graph_specs import GRID, grid_graph, image_graph, text_inputs, tower_features
from triptych_export.poolers.classifier import describe_head
from triptych_export.poolers.pooler import Body, PoolerOptions
from triptych_export.targets import Target


@dataclass(frozen=True, kw_only=True)
class ImageEncoderModel(SourceModel):
    encoder: ImageEncoder

    def body(self) -> Body:
        config = self.encoder.head.module.config
        head = None
        if config.num_labels:
            head = describe_head(self.checkpoint, "classify", config.num_labels)
        return Body(width=config.width, pooling="cls", head=head)

    def language_spec(self) -> TextTowerSpec | None:
        return self.encoder.text.spec if self.encoder.text else None

    def vision_spec(self) -> VisionSpec:
        config = self.encoder.head.module.config
        return VisionSpec(
            family=IMAGE_ENCODER.name,
            pixels=self.encoder.tower.pixels,
            rows_per_image=self.encoder.tower.network.module.patches.positions.shape[1],
            query_width=config.width + config.num_labels,
        )

    def check_pooler(self, name: str, options: PoolerOptions) -> None:
        if options.head or options.matryoshka or options.pooling:
            raise TriptychError(
                f"{name} is an image encoder, and takes no --head, --matryoshka or --pooling"
            )

    def manifest(self, target: Target, **shared: Any) -> ImageEncoderManifest:
        return ImageEncoderManifest(
            vision=self.vision_spec(), text_tower=self.language_spec(), **shared
        )

    def with_shortcuts(self, manifest: Manifest) -> Manifest:
        assert isinstance(manifest, ImageEncoderManifest)
        is_exact = limits_for(manifest.quantization.values()).exact
        return replace(manifest, reduces_jpegs=not is_exact)

    def components(self, destination: Destination) -> list[Component]:
        tower = self.encoder.tower
        pooled = (1, self.vision_spec().query_width)
        graphs = [image_graph("image_head", self.encoder.head, tower_features(tower), pooled)]
        text = self.encoder.text
        if text:
            path = layout.tokenizer_path(destination.repository, destination.manifest)
            text.tokenizer.save(str(path), pretty=False)
            vectors = (*GRID, text.spec.width)
            graphs.append(grid_graph("text_tower", text.network, text_inputs(), vectors))
        component = TowerComponent(
            tower,
            graphs,
            destination.repository,
            destination.manifest,
            tries_amx=not destination.precision_is_named,
        )
        return [component]

    def checks(self, text: str | None = None, images: Sequence[Image] = ()) -> list[Check]:
        return [ImageEncoderGate(self.checkpoint, self.encoder, text, images)]

    def prompt_cases(
        self, manifest: Manifest, load_options: dict[str, Any]
    ) -> Iterator[PromptCase]:
        """It never reads two texts as one."""
        cases = text_cases(self.checkpoint, manifest, load_options, chats=False)
        return (case for case in cases if "text_pair" not in case.request)


def takes(source: Source) -> bool:
    return is_image_encoder(source.checkpoint)


def open_model(source: Source) -> ImageEncoderModel:
    encoder = open_image_encoder(source.checkpoint)
    return ImageEncoderModel(checkpoint=source.checkpoint, encoder=encoder)
