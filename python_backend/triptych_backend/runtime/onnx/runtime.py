"""Loading an export's graphs into ONNX Runtime."""

from collections.abc import Sequence

from triptych_backend.runtime.onnx.decoder import OnnxDecoder
from triptych_backend.runtime.onnx.encoder import OnnxEncoder
from triptych_backend.runtime.onnx.graph import OnnxGraph, OnnxGridGraph
from triptych_backend.runtime.onnx.source import OnnxSourceDecoder
from triptych_backend.runtime.protocol import EncoderRunner, Export, Graph, GridGraph, ModelRunner
from triptych_backend.runtime.slots import SlotRunner
from triptych_contract.runtimes import ONNX_RUNTIME


class OnnxRuntime:
    spec = ONNX_RUNTIME

    def load_runner(self, export: Export) -> ModelRunner:
        if export.language_model.reads_source:
            encoder = self.load_grid_graph(export, "source_encoder")
            return SlotRunner(OnnxSourceDecoder(export, encoder))
        return SlotRunner(OnnxDecoder(export))

    def load_chain(self, export: Export, graphs: Sequence[str], item_shape: Sequence[int]) -> Graph:
        return OnnxGraph([export.path(graph) for graph in graphs], export.settings.hardware.threads)

    def load_grid_graph(self, export: Export, graph: str) -> GridGraph:
        return OnnxGridGraph(export.path(graph), export.settings.hardware.threads)

    def load_encoder(self, export: Export) -> EncoderRunner:
        return OnnxEncoder(export.path("encoder"), export.settings.hardware.threads)
