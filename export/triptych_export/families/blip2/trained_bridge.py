"""A folder from `triptych bridge`: a Q-Former between two checkpoints that lie elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from triptych_contract.manifest import Origin
from triptych_export import STARTER
from triptych_export.bridge.description import DESCRIPTION, bridge_revision
from triptych_export.bridge.stored import open_bridge
from triptych_export.families.base import Source, folder_origin
from triptych_export.families.blip2 import reference
from triptych_export.families.blip2.captioning import BridgedModel


@dataclass(frozen=True, kw_only=True)
class TrainedBridgeModel(BridgedModel):
    """Its `checkpoint` is the language model's."""

    is_starter: bool

    @property
    def location(self) -> str:
        return STARTER if self.is_starter else str(self.bridge.folder.resolve())

    def origin(self, repository: Path) -> Origin:
        revision = bridge_revision(self.bridge.folder)
        if self.is_starter:
            return Origin(kind=STARTER, location=STARTER, revision=revision)
        return folder_origin(self.location, revision, repository)

    def reference_image_embeds(self, model: Any, images: Sequence[Image]) -> list[Tensor]:
        """`model` is the language model alone."""
        return super().reference_image_embeds(reference.blip2(self.bridge, model), images)


def takes(source: Source) -> bool:
    return (source.folder / DESCRIPTION).is_file()


def open_model(source: Source) -> TrainedBridgeModel:
    bridge = open_bridge(source.folder)
    return TrainedBridgeModel(
        checkpoint=bridge.language_model.checkpoint,
        language_model=bridge.language_model,
        bridge=bridge,
        is_starter=source.name == STARTER,
    )
