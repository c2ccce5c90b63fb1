"""The parts of an export that the gate judges one by one, and the precisions to try for each."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from triptych_backend.media.images import to_pixel_values
from triptych_contract import layout
from triptych_contract.manifest import Manifest
from triptych_export import samples
from triptych_export.bridge.stored import Bridge
from triptych_export.gate.checks import token_windows
from triptych_export.graphs.calibration import ChannelSizes, blend, calibrate
from triptych_export.graphs.description import GraphSpec, Precision
from triptych_export.graphs.int8 import Int8
from triptych_export.progress import say
from triptych_export.samples.drawings import calibration_pictures
from triptych_export.sources import Source
from triptych_export.targets import write_graph

# A precision for each of a part's graphs, in their order.
Recipe = tuple[Precision, ...]
_FP32 = Precision()


def precisions_to_try(manifest: Manifest, asked: str) -> list[str]:
    """Fastest first. fp16 comes before bf16, which is no faster and rounds 8 times as much."""
    if asked != "auto":
        return [asked]
    if manifest.runtime == "onnxruntime":
        return ["int8", "fp32"]
    return ["fp16", "bf16", "fp32"] if manifest.build.gpu or manifest.build.tensorrt else ["fp32"]


class Part(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Its graphs."""

    def recipes(self, precision: str) -> Iterable[Recipe]:
        """Fastest first."""

    def write(self, graph: str, precision: Precision) -> None: ...


class _OwnNetworks:
    """A part made of the networks in `triptych_models`."""

    def __init__(self, graphs: Sequence[GraphSpec], repository: Path, manifest: Manifest) -> None:
        self._graphs = {graph.name: graph for graph in graphs}
        self._repository = repository
        self._manifest = manifest
        self.names = list(self._graphs)

    def write(self, graph: str, precision: Precision) -> None:
        write_graph(self._graphs[graph], precision, self._repository, self._manifest)


class LanguagePart(_OwnNetworks):
    def __init__(
        self, source: Source, vision: "VisionPart | None", repository: Path, manifest: Manifest
    ) -> None:
        self._vision = vision
        self._source = source
        self._network = source.language_model.network
        self._spec = spec = manifest.language
        self._runtime = manifest.runtime
        folder = layout.version_folder(repository, manifest.name, layout.LANGUAGE_MODEL)
        source.language_model.tokenizer.save(str(folder / layout.TOKENIZER_FILE), False)
        np.save(
            folder / layout.TOKEN_EMBEDDINGS_FILE, self._network.weight("tokens.weight").numpy()
        )

        # ONNX Runtime takes rows packed end to end, and TensorRT a grid.
        packed = self._runtime == "onnxruntime"
        rows, integers = (("rows",), np.int64) if packed else (("lines", "columns"), np.int32)
        inputs = {
            "embeds": (np.float32, (*rows, spec.width)),
            "positions": (integers, rows),
            "logit_rows": (integers, ("logit_rows",)),
        }
        outputs = {"hidden": (*rows, spec.width), "logits": ("logit_rows", spec.vocab_size)}
        graph = GraphSpec("language_model", self._network, inputs, outputs)
        super().__init__([graph], repository, manifest)

    def recipes(self, precision: str) -> list[Recipe]:
        """Rounding does the most harm in the first block, and then in the last."""
        if (precision, self._runtime) == ("fp32", "onnxruntime"):
            # On some processors, fp32's own rounding takes GPT-2's logits just past their limit.
            return [(_FP32,), (Precision(in_parts=True),)]
        if precision != "int8":
            return [(Precision(precision),)]
        first, last = "blocks.0", f"blocks.{self._spec.layers - 1}"
        if self._runtime == "tensorrt":
            wides = [(), (first,), (first, last, "blocks.*.down")]
            return [(Precision("fp16", Int8({}, None, wide=wide)),) for wide in wides]
        sizes = self._calibrate()
        recipes = [
            Int8(sizes, 128),
            Int8(sizes, 128, fine=(first, last)),
            Int8(sizes, 32, wide=(first,)),
        ]
        if self._spec.layers > 2:
            recipes.append(Int8(sizes, 32, wide=(first, last, "head")))
        return [(Precision("fp32", recipe),) for recipe in recipes]

    def _calibrate(self) -> ChannelSizes:
        say("Calibrating the language model")
        ids = token_windows(self._source, samples.calibration_text())[0]
        table = self._network.weight("tokens.weight")
        sizes = self._sizes(table[ids])
        if self._vision:
            # Image rows excite other channels than words do.
            rows = self._vision.calibration_rows()
            text = table[[self._spec.bos_id or 0, *ids[:4]]].expand(len(rows), -1, -1)
            sizes = blend(sizes, self._sizes(torch.cat([rows, text], dim=1)))
        return sizes

    def _sizes(self, embeds: torch.Tensor) -> ChannelSizes:
        positions = torch.arange(embeds.shape[-2])
        return calibrate(self._network, embeds, positions, torch.tensor([0]))[0]


class VisionPart(_OwnNetworks):
    """The tower, the Q-Former and the projection. The last two are a small share of the work."""

    def __init__(self, bridge: Bridge, repository: Path, manifest: Manifest) -> None:
        self._bridge = bridge
        self._tower = tower = bridge.tower
        queries = ("images", *bridge.qformer.module.queries.weight.shape[1:])
        shapes = {
            "pixel_values": ("images", 3, tower.pixels.size, tower.pixels.size),
            "features": ("images", *tower.network.module.patches.positions.shape[1:]),
            "queries": queries,
            "image_rows": (*queries[:2], manifest.language.width),
        }
        networks = (tower.network, bridge.qformer, bridge.projection)
        graphs = [
            GraphSpec(name, network, {source: (np.float32, shapes[source])}, {out: shapes[out]})
            for (name, (source, out)), network in zip(
                layout.IMAGE_GRAPH_TENSORS.items(), networks, strict=True
            )
        ]
        super().__init__(graphs, repository, manifest)

    def recipes(self, precision: str) -> Iterator[Recipe]:
        if self._manifest.runtime == "onnxruntime" and precision == "int8":
            for block in (128, 32):
                yield Precision("fp32", Int8(self._calibration[0], block)), _FP32, _FP32
            return
        tower = rest = Precision("fp16" if precision == "int8" else precision)
        if precision == "int8":
            tower = Precision("fp16", Int8({}, None))
        if rest != _FP32:
            on_cpu = layout.runtime_of(self._manifest, "projection") == "onnxruntime"
            yield tower, rest, _FP32 if on_cpu else rest
        yield tower, _FP32, _FP32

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
