"""The graphs of an export that get a precision of their own, and the precisions to try."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from triptych_backend.media.images import to_pixel_values
from triptych_contract import layout
from triptych_contract.manifest import Manifest
from triptych_export import samples
from triptych_export.bridge.stored import Bridge
from triptych_export.gate.checks import token_windows
from triptych_export.graphs.calibration import calibrate
from triptych_export.graphs.cpu import write_graph
from triptych_export.graphs.int8 import Int8
from triptych_export.progress import say
from triptych_export.samples.drawings import calibration_pictures
from triptych_export.sources import Source


class LanguagePart:
    graph = "language_model"

    def __init__(self, source: Source, repository: Path, manifest: Manifest) -> None:
        self._source = source
        self._network = source.language_model.network
        self._spec = manifest.language
        self._path = layout.graph_path(repository, manifest.name, self.graph)
        source.language_model.tokenizer.save(
            str(self._path.with_name(layout.TOKENIZER_FILE)), False
        )
        table = self._network.weight("tokens.weight").numpy()
        np.save(self._path.with_name(layout.TOKEN_EMBEDDINGS_FILE), table)

    def int8_recipes(self) -> Iterator[Int8]:
        """Fastest first."""
        say("Calibrating the language model")
        ids = token_windows(self._source, samples.calibration_text())[0]
        embeds = self._network.weight("tokens.weight")[ids]
        sizes = calibrate(self._network, [embeds, torch.arange(len(ids)), torch.tensor([0])])
        yield from (Int8(128, sizes), Int8(32, sizes), Int8(32, sizes, wide_head=True))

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

    def int8_recipes(self) -> Iterator[Int8]:
        say("Calibrating the vision tower")
        pixels = np.stack([to_pixel_values(p, self._tower.pixels) for p in calibration_pictures()])
        sizes = calibrate(self._tower.network, [torch.from_numpy(pixels)])
        yield from (Int8(128, sizes), Int8(32, sizes))

    def write(self, int8: Int8 | None) -> None:
        side = self._tower.pixels.size
        inputs = {"pixel_values": (np.float32, ("images", 3, side, side))}
        write_graph(self._tower.network, self._path, inputs, {"features": self._features}, int8)
