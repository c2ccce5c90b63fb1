"""The parts of an export that the gate judges one by one, and the precisions to try for each."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from triptych_backend.inputs.images import to_pixel_values
from triptych_contract import layout
from triptych_contract.manifest import Manifest
from triptych_export import samples
from triptych_export.gate.texts import Sample, after_image, as_sample, token_windows
from triptych_export.graph_specs import language_graphs, tower_graph
from triptych_export.language_models import LanguageModel
from triptych_export.lowering.description import GraphSpec, Precision
from triptych_export.progress import say
from triptych_export.quantization.calibration import ChannelSizes, blend, calibrate
from triptych_export.quantization.int8 import Int8
from triptych_export.quantization.processor import mixed_rows_pay
from triptych_export.samples.drawings import calibration_pictures
from triptych_export.targets import write_graph
from triptych_export.tokenizer import write_tokenizer
from triptych_export.towers import VisionTower
from triptych_export.weights import Network

# A precision for each of a part's graphs, in their order.
Recipe = tuple[Precision, ...]
_FP32 = Precision()
# Below this, unmixed rows pass the gate on some texts and fail on others, as they do for GPT-2.
_LEAST_WEIGHTS_FOR_ROWS = 500_000_000


def precisions_to_try(manifest: Manifest, asked: str) -> list[str]:
    """Fastest first. fp16 comes before bf16, which is no faster and rounds 8 times as much."""
    if asked != "auto":
        return [asked]
    if not manifest.runtime_spec.uses_gpu:
        return ["int8", "fp32"]
    return ["fp16", "bf16", "fp32"] if manifest.build.gpu or manifest.build.tensorrt else ["fp32"]


class Part(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Its graphs."""

    def recipes(self, precision: str) -> Iterable[Recipe]:
        """Fastest first."""

    def write(self, graph: str, precision: Precision) -> None: ...


class VisionSide(Part, Protocol):
    """The graphs before a language model."""

    def calibration_rows(self) -> Tensor:
        """Some pictures as the language model receives them, [pictures, rows, width]."""


class OwnNetworks:
    """A part made of the networks in `triptych_models`."""

    def __init__(self, graphs: Sequence[GraphSpec], repository: Path, manifest: Manifest) -> None:
        self._graphs = {graph.name: graph for graph in graphs}
        self._repository = repository
        self._manifest = manifest
        self.names = list(self._graphs)

    def write(self, graph: str, precision: Precision) -> None:
        write_graph(self._graphs[graph], precision, self._repository, self._manifest)


class LanguagePart(OwnNetworks):
    def __init__(
        self,
        language: LanguageModel,
        vision: VisionSide | None,
        repository: Path,
        manifest: Manifest,
    ) -> None:
        self._vision = vision
        self._language = language
        self._network = language.network
        self._spec = language.spec
        self._runtime = layout.runtime_of(manifest, "language_model")
        folder = layout.version_folder(repository, manifest.name, layout.LANGUAGE_MODEL)
        write_tokenizer(language.tokenizer, language.chat, repository, manifest)
        np.save(
            folder / layout.TOKEN_EMBEDDINGS_FILE, self._network.weight("tokens.weight").numpy()
        )

        super().__init__(language_graphs(language, self._runtime), repository, manifest)

    def recipes(self, precision: str) -> list[Recipe]:
        on_cpu = not self._runtime.uses_gpu
        if precision not in self._runtime.precisions:  # Experts, in an int8 export for TensorRT.
            precision = "fp16"
        if precision != "int8":
            return [(Precision(precision),) * len(self.names)]
        sizes = self._calibrate() if on_cpu else [{}] * len(self.names)
        if self._spec.has_experts:
            # A rounding error before the router can change its choice, which is a large error.
            others = ("*.qkv", "*.attention_out", "*.mlp", "head")
            ladder = Int8(sizes[0], 128), Int8(sizes[0], 32), Int8(sizes[0], 32, wide=others)
            return [(Precision("fp32", one),) for one in ladder]
        networks = self._language.networks
        mixed = on_cpu and mixed_rows_pay(self._spec.width)
        ladders = [
            _int8_ladder(network, some, _is_large(self._network), mixed)
            for network, some in zip(networks, sizes, strict=True)
        ]
        return list(zip(*ladders, strict=False))

    def _calibrate(self) -> list[ChannelSizes]:
        say("Calibrating the language model")
        windows = token_windows(self._language, samples.calibration_text())
        # A decoder with a source has short windows, and takes as many as make up one long one.
        taken = [
            one
            for one in windows[: 4 if self._spec.reads_source else 1]
            if len(one) == len(windows[0])
        ]
        sizes = self._sizes([as_sample(self._spec, one) for one in taken], None)
        if self._vision:
            # Image rows excite other channels than words do.
            rows = self._vision.calibration_rows()
            seen = self._sizes([after_image(self._spec, windows[0])] * len(rows), rows)
            sizes = [blend(*both) for both in zip(sizes, seen, strict=True)]
        return sizes

    def _sizes(self, texts: Sequence[Sample], image_rows: Tensor | None) -> list[ChannelSizes]:
        """For each graph. The texts are of one length."""
        embeds = self._network.weight("tokens.weight")[torch.tensor([one.ids for one in texts])]
        if image_rows is not None:
            embeds = torch.cat([image_rows, embeds], dim=1)
        first = torch.tensor([0])
        if not (encoder := self._language.encoder):
            return [calibrate(self._network, embeds, torch.arange(embeds.shape[1]), first)[0]]
        own = len(texts[0].ids) - texts[0].num_source
        read, written = embeds[:, :-own], embeds[:, -own:]
        distances = [torch.arange(n) - torch.arange(n)[None, :, None] for n in (read.shape[1], own)]
        no_mask = torch.zeros(1, 1, 1, 1)
        encoder_sizes, (_, source) = calibrate(encoder, read, distances[0], no_mask)
        inputs = written, first, distances[1], no_mask, no_mask, source
        return [calibrate(self._network, *inputs)[0], encoder_sizes]


def early_blocks(network: Network[Any], one_in: int = 6) -> tuple[str, ...]:
    """The first of them, whose errors all later blocks magnify."""
    return (f"blocks.[0-{min(9, max(0, len(network.module.blocks) // one_in - 1))}]",)


def _is_large(network: Network[Any]) -> bool:
    return sum(map(Tensor.numel, network.module.parameters())) >= _LEAST_WEIGHTS_FOR_ROWS


def _int8_ladder(
    network: Network[Any], sizes: ChannelSizes, large: bool, mixed: bool
) -> list[Precision]:
    """Rounding does the most harm in the first block, and then in the last.

    Without `sizes` it is for TensorRT, which rounds weights alone.
    """
    count = len(network.module.blocks)
    first, last = "blocks.0", f"blocks.{count - 1}"
    if not sizes:
        wides = [(), (first,), (first, last, "blocks.*.down")]
        return [Precision("fp16", Int8({}, None, wide=wide)) for wide in wides]
    recipes = [
        *[Int8(sizes, 128, by_rows=("blocks",), grouped=early_blocks(network))] * large,
        *[Int8(sizes, 128, by_rows=("blocks", "head"), mixed=True)] * mixed,
        Int8(sizes, 128),
        Int8(sizes, 128, fine=(first, last)),
        Int8(sizes, 32, wide=(first,)),
    ]
    if count > 2:
        recipes.append(Int8(sizes, 32, wide=(first, last, "head")))
    return [Precision("fp32", recipe) for recipe in recipes]


class WithTower(OwnNetworks):
    """The tower, then graphs that are a small share of the work."""

    def __init__(
        self, tower: VisionTower, graphs: Sequence[GraphSpec], repository: Path, manifest: Manifest
    ) -> None:
        self._tower = tower
        super().__init__([tower_graph(tower), *graphs], repository, manifest)

    def recipes(self, precision: str) -> Iterator[Recipe]:
        rest = self.names[1:]
        exact = [_FP32] * len(rest)
        if not self._manifest.runtime_spec.uses_gpu and precision == "int8":
            sizes = self._calibration[0]
            if _is_large(self._tower.network):
                early = early_blocks(self._tower.network)
                yield Precision("fp32", Int8(sizes, 128, wide=early, by_rows=("blocks",))), *exact
            if mixed_rows_pay(self._tower.network.module.patches.positions.shape[2]):
                yield Precision("fp32", Int8(sizes, 128, by_rows=("blocks",), mixed=True)), *exact
            for block in (128, 32):
                yield Precision("fp32", Int8(sizes, block)), *exact
            return
        tower = half = Precision("fp16" if precision == "int8" else precision)
        if precision == "int8":
            tower = Precision("fp16", Int8({}, None))
        if half != _FP32:
            runtimes = (layout.runtime_of(self._manifest, name) for name in rest)
            yield tower, *(half if one.uses_gpu else _FP32 for one in runtimes)
        yield tower, *exact

    @cached_property
    def _calibration(self) -> tuple[ChannelSizes, Tensor]:
        say("Calibrating the vision tower")
        pixels = np.stack([to_pixel_values(p, self._tower.pixels) for p in calibration_pictures()])
        return calibrate(self._tower.network, torch.from_numpy(pixels))
