"""Opening an export's graphs in the runtime that its manifest names."""

from pathlib import Path

from triptych_backend.runtime.onnx_decoder import OnnxDecoder
from triptych_backend.runtime.onnx_graph import OnnxGraph
from triptych_backend.runtime.protocol import Decoder, Graph
from triptych_contract.errors import TriptychError, quote
from triptych_contract.layout import graph_path
from triptych_contract.manifest import Manifest
from triptych_contract.settings import Settings


def load_decoder(repository: Path, manifest: Manifest, settings: Settings) -> Decoder:
    return OnnxDecoder(_path(repository, manifest, "language_model"), manifest.language, settings)


def load_graph(repository: Path, manifest: Manifest, graph: str, settings: Settings) -> Graph:
    return OnnxGraph(_path(repository, manifest, graph), settings.threads)


def _path(repository: Path, manifest: Manifest, graph: str) -> Path:
    if manifest.runtime != "onnxruntime":
        raise TriptychError(
            f"{manifest.name} needs the runtime {quote(manifest.runtime)}; upgrade Triptych"
        )
    return graph_path(repository, manifest.name, graph)
