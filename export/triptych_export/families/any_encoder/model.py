"""Any text model, served as an encoder: it embeds and classifies, and does not generate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from triptych_contract.manifest import EncoderManifest, TextSpec
from triptych_export.components import Component
from triptych_export.families.any_encoder.component import EncoderComponent
from triptych_export.families.any_encoder.gate import EncoderGate
from triptych_export.families.any_encoder.opening import TextEncoder, open_encoder
from triptych_export.families.base import Check, Destination, Source, SourceModel
from triptych_export.poolers.pooler import Body
from triptych_export.targets import Target


@dataclass(frozen=True, kw_only=True)
class EncoderModel(SourceModel):
    encoder: TextEncoder

    def body(self) -> Body:
        return self.encoder.body

    def language_spec(self) -> TextSpec:
        return self.encoder.language

    def manifest(self, target: Target, **shared: Any) -> EncoderManifest:
        return EncoderManifest(language=self.language_spec(), encoder=self.encoder.spec, **shared)

    def components(self, destination: Destination) -> list[Component]:
        component = EncoderComponent(
            self.encoder,
            destination.repository,
            destination.manifest,
            destination.scratch,
            insist=destination.precision_is_named,
        )
        return [component]

    def checks(self, text: str | None = None, images: Sequence[Image] = ()) -> list[Check]:
        return [EncoderGate(self.encoder, text)]


def open_model(source: Source) -> EncoderModel:
    encoder = open_encoder(source.checkpoint, source.trust_remote_code)
    return EncoderModel(checkpoint=source.checkpoint, encoder=encoder)
