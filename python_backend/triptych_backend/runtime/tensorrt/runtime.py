"""Loading an export's engines."""

from collections.abc import Callable, Sequence
from pathlib import Path

from triptych_backend.runtime.device.graph import DeviceGraph
from triptych_backend.runtime.device.hardware import Device, on_the_device
from triptych_backend.runtime.device.slot_decoder import DeviceSlotDecoder
from triptych_backend.runtime.protocol import EncoderRunner, Export, Graph, GridGraph, ModelRunner
from triptych_backend.runtime.slots import SlotRunner
from triptych_backend.runtime.tensorrt.encoder import TensorRtEncoder
from triptych_backend.runtime.tensorrt.engine import LoadedEngine, TensorRtEngine
from triptych_backend.runtime.tensorrt.networks import (
    TensorRtGridGraph,
    TensorRtImageNetwork,
    TensorRtLanguageNetwork,
)
from triptych_contract import layout
from triptych_contract.manifest import (
    EncoderManifest,
    Manifest,
)
from triptych_contract.runtimes import TENSORRT
from triptych_contract.serving import built_settings
from triptych_contract.step_shapes import EncoderShapes, StepShapes

OpenEngine = Callable[[Path, Manifest, Device], LoadedEngine]


class TensorRtRuntime:
    spec = TENSORRT

    def __init__(self, open_engine: OpenEngine = TensorRtEngine) -> None:
        """Where there is no GPU, the gate opens the engines' ONNX files in their place."""
        self._open_engine = open_engine

    def load_runner(self, export: Export) -> ModelRunner:
        shapes = StepShapes(export.language_model, export.settings)
        with on_the_device(export) as device:
            engine = self._engine(export, "language_model", device)
            network = TensorRtLanguageNetwork(engine, shapes, device)
            encoder = None
            if export.language_model.reads_source:
                encoder = self._grid_graph(export, "source_encoder", device)
            return SlotRunner(DeviceSlotDecoder(network, export, device, encoder))

    def load_chain(self, export: Export, graphs: Sequence[str], item_shape: Sequence[int]) -> Graph:
        with on_the_device(export) as device:
            networks = [
                TensorRtImageNetwork(
                    self._engine(export, graph, device), layout.IMAGE_GRAPH_TENSORS[graph], device
                )
                for graph in graphs
            ]
            return DeviceGraph(networks, item_shape, device, layout.max_batch(export.manifest))

    def load_grid_graph(self, export: Export, graph: str) -> GridGraph:
        with on_the_device(export) as device:
            return self._grid_graph(export, graph, device)

    def load_encoder(self, export: Export) -> EncoderRunner:
        manifest = export.manifest
        assert isinstance(manifest, EncoderManifest)
        # A batch past the engine's own limits is run in parts.
        built = EncoderShapes(manifest.language, built_settings(manifest))
        with on_the_device(export) as device:
            engine = self._engine(export, "encoder", device)
            return TensorRtEncoder(engine, manifest.encoder, built, device)

    def _engine(self, export: Export, graph: str, device: Device) -> LoadedEngine:
        return self._open_engine(export.path(graph, layout.ENGINE_SUFFIX), export.manifest, device)

    def _grid_graph(self, export: Export, graph: str, device: Device) -> TensorRtGridGraph:
        engine = self._engine(export, graph, device)
        return TensorRtGridGraph(engine, layout.GRID_GRAPH_OUTPUTS[graph], device)
