"""The graphs of an export that get a precision of their own, and the precisions to try."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from triptych_backend.media.images import to_pixel_values
from triptych_contract import layout
from triptych_contract.manifest import Manifest
from triptych_export import samples
from triptych_export.bridge.stored import Bridge
from triptych_export.gate.checks import token_windows
from triptych_export.graphs.calibration import ChannelSizes, blend, calibrate
from triptych_export.graphs.cpu import write_graph
from triptych_export.graphs.int8 import Int8
from triptych_export.progress import say
from triptych_export.samples.drawings import calibration_pictures
from triptych_export.sources import Source


class LanguagePart:
    graph = "language_model"

    def __init__(
        self, source: Source, vision: "VisionPart | None", repository: Path, manifest: Manifest
    ) -> None:
        self._vision = vision
        self._source = source
        self._network = source.language_model.network
        self._spec = manifest.language
        self._path = layout.graph_path(repository, manifest.name, self.graph)
        source.language_model.tokenizer.save(
            str(self._path.with_name(layout.TOKENIZER_FILE)), False
        )
        table = self._network.weight("tokens.weight").numpy()
        np.save(self._path.with_name(layout.TOKEN_EMBEDDINGS_FILE), table)

    def int8_recipes(self) -> list[Int8]:
        """Fastest first. Rounding does the most harm in the first block, and then in the last."""
        say("Calibrating the language model")
        ids = token_windows(self._source, samples.calibration_text())[0]
        table = self._network.weight("tokens.weight")
        sizes = self._sizes(table[ids])
        if self._vision:
            # Image rows excite other channels than words do.
            rows = self._vision.calibration_rows()
            text = table[[self._spec.bos_id or 0, *ids[:4]]].expand(len(rows), -1, -1)
            sizes = blend(sizes, self._sizes(torch.cat([rows, text], dim=1)))
        first, last = "blocks.0", f"blocks.{self._spec.layers - 1}"
        recipes = [
            Int8(sizes, 128),
            Int8(sizes, 128, fine=(first, last)),
            Int8(sizes, 32, wide=(first,)),
        ]
        if self._spec.layers > 2:
            recipes.append(Int8(sizes, 32, wide=(first, last, "head")))
        return recipes

    def _sizes(self, embeds: torch.Tensor) -> ChannelSizes:
        positions = torch.arange(embeds.shape[-2])
        return calibrate(self._network, embeds, positions, torch.tensor([0]))[0]

    def write(self, int8: Int8 | None) -> None:
        rows = ("rows", self._spec.width)
        inputs = {
            "embeds": (np.float32, rows),
            "positions": (np.int64, ("rows",)),
            "logit_rows": (np.int64, ("logit_rows",)),
        }
        outputs = {"hidden": rows, "logits": ("logit_rows", self._spec.vocab_size)}
        write_graph(self._network, self._path, inputs, outputs, int8)


class VisionPart:
    """The tower. The Q-Former and projection are a hundredth of the work, and stay in fp32."""

    graph = "vision_tower"

    def __init__(self, bridge: Bridge, repository: Path, manifest: Manifest) -> None:
        self._bridge = bridge
        self._tower = bridge.tower
        self._path = layout.graph_path(repository, manifest.name, self.graph)
        self._features = ("images", *self._tower.network.module.patches.positions.shape[1:])
        queries = ("images", *bridge.qformer.module.queries.weight.shape[1:])
        rows = (*queries[:2], manifest.language.width)
        write_graph(
            bridge.qformer,
            layout.graph_path(repository, manifest.name, "qformer"),
            {"features": (np.float32, self._features)},
            {"queries": queries},
            None,
        )
        write_graph(
            bridge.projection,
            layout.graph_path(repository, manifest.name, "projection"),
            {"queries": (np.float32, queries)},
            {"image_rows": rows},
            None,
        )

    def int8_recipes(self) -> list[Int8]:
        sizes, _ = self._calibration
        return [Int8(sizes, 128), Int8(sizes, 32)]

    def calibration_rows(self) -> torch.Tensor:
        """The calibration pictures, as the language model receives them."""
        _, rows = self._calibration
        for network in (self._bridge.qformer, self._bridge.projection):
            _, rows = calibrate(network, rows)
        return rows

    @cached_property
    def _calibration(self) -> tuple[ChannelSizes, torch.Tensor]:
        say("Calibrating the vision tower")
        pixels = np.stack([to_pixel_values(p, self._tower.pixels) for p in calibration_pictures()])
        return calibrate(self._tower.network, torch.from_numpy(pixels))

    def write(self, int8: Int8 | None) -> None:
        side = self._tower.pixels.size
        inputs = {"pixel_values": (np.float32, ("images", 3, side, side))}
        write_graph(self._tower.network, self._path, inputs, {"features": self._features}, int8)
