"""DeepEncoder V2's component of an export."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from triptych_backend.inputs.images import to_pixel_values
from triptych_contract.manifest import Manifest
from triptych_contract.quantization import QuantSpec
from triptych_contract.vision_families import PAGE_GRAPHS
from triptych_export.components import Candidate, NetworksComponent, early_blocks
from triptych_export.families.deepseek.opening import PageReader
from triptych_export.graph_specs import image_graph
from triptych_export.lowering.description import GraphSpec, Precision
from triptych_export.progress import say
from triptych_export.quantization.calibration import ChannelSizes, calibrate
from triptych_export.samples import pages


class PageComponent(NetworksComponent):
    def __init__(self, reader: PageReader, repository: Path, manifest: Manifest) -> None:
        self._reader = reader
        super().__init__(_graphs(reader), repository, manifest)

    def candidates(self, precision: str) -> Iterator[Candidate]:
        projection = Precision.of_floats("fp32")
        for tower, flow in self._pairs(precision):
            for_each_size = (tower, flow) * len(PAGE_GRAPHS)
            yield *for_each_size, projection

    def calibration_embeds(self) -> Tensor:
        """The calibration page's view, as the language model receives it."""
        rows: Tensor = calibrate(self._reader.networks["projection"], self._calibration[1])[1]
        return rows

    def _pairs(self, precision: str) -> Iterator[tuple[Precision, Precision]]:
        if precision != "int8":
            yield Precision.of_floats(precision), Precision.of_floats(precision)
        elif self._manifest.runtime_spec.builds_engines:
            yield Precision.int8_weights(), Precision.int8_weights()
            yield Precision.of_floats("fp16"), Precision.int8_weights()
        else:
            towers, flows = map(self._int8_ladder, PAGE_GRAPHS["view"], self._calibration[0])
            yield from zip(towers, flows, strict=True)

    def _int8_ladder(self, graph: str, sizes: ChannelSizes) -> list[Precision]:
        early = early_blocks(self._reader.networks[graph], one_in=3)
        specs = [
            QuantSpec(bits=8, group_size=128, per_token=("blocks",), keep_floats=early),
            QuantSpec(bits=8, group_size=32, keep_floats=early),
        ]
        return [Precision(spec, sizes) for spec in specs]

    @cached_property
    def _calibration(self) -> tuple[list[ChannelSizes], Tensor]:
        """On a view alone. A tile's graphs have the same weights."""
        say("Calibrating the vision encoder")
        pixels = to_pixel_values(pages.calibration_page(), self._reader.spec.pixels)
        x = torch.from_numpy(pixels)[None]
        found = []
        for graph in PAGE_GRAPHS["view"]:
            sizes, x = calibrate(self._reader.networks[graph], x)
            found.append(sizes)
        return found, x


def _graphs(reader: PageReader) -> list[GraphSpec]:
    networks = reader.networks
    width = reader.spec.query_width
    graphs = []
    for tower, flow in PAGE_GRAPHS.values():
        config = networks[tower].module.config
        pixels = (3, config.input_size, config.input_size)
        features = (config.num_tokens, width)
        graphs.append(image_graph(tower, networks[tower], pixels, features))
        graphs.append(image_graph(flow, networks[flow], features, features))
    projection = networks["projection"]
    image_embeds = ("separated_rows", projection.module.linear.out_features)
    graphs.append(image_graph("projection", projection, ("rows", width), image_embeds))
    return graphs
