"""Opening an export's graphs in the runtime that its manifest names.

The device runtimes are imported only when they are used, since they bring torch.
"""

from collections.abc import Sequence
from pathlib import Path

from triptych_backend.runtime.onnx_decoder import OnnxDecoder
from triptych_backend.runtime.onnx_encoder import OnnxEncoder
from triptych_backend.runtime.onnx_graph import OnnxGraph, OnnxGridGraph
from triptych_backend.runtime.onnx_source import OnnxSourceDecoder
from triptych_backend.runtime.protocol import Decoder, Encoder, Graph, GridGraph
from triptych_contract import layout
from triptych_contract.errors import TriptychError, quote
from triptych_contract.manifest import RUNTIMES, Manifest
from triptych_contract.placement import check_ranks
from triptych_contract.settings import Settings


def load_decoder(repository: Path, manifest: Manifest, settings: Settings) -> Decoder:
    check_ranks(manifest, settings)
    if settings.ranks > 1:
        from triptych_backend.runtime.device.parallel.decoder import ParallelDecoder

        return ParallelDecoder(repository, manifest, settings)
    if _on_device(manifest, "language_model"):
        from triptych_backend.runtime.device import loading

        return loading.load_decoder(repository, manifest, settings)
    path = layout.graph_path(repository, manifest.name, "language_model")
    if manifest.language.reads_source:
        encoder = load_grid_graph(repository, manifest, "source_encoder", settings)
        return OnnxSourceDecoder(path, encoder, manifest.language, settings)
    return OnnxDecoder(path, manifest.language, settings)


def load_grid_graph(
    repository: Path, manifest: Manifest, graph: str, settings: Settings
) -> GridGraph:
    if _on_device(manifest, graph):
        from triptych_backend.runtime.device import loading

        return loading.load_grid_graph(repository, manifest, graph, settings)
    return OnnxGridGraph(layout.graph_path(repository, manifest.name, graph), settings.threads)


def load_stage_graphs(repository: Path, manifest: Manifest, role: str, settings: Settings) -> Graph:
    spec, graphs = layout.stages(manifest)[role].inputs[0], layout.graphs_in(manifest, role)
    return load_chain(repository, manifest, graphs, spec.dims[1:], settings)


def load_chain(
    repository: Path,
    manifest: Manifest,
    graphs: Sequence[str],
    item_shape: Sequence[int],
    settings: Settings,
) -> Graph:
    if _on_device(manifest, graphs[0]):
        from triptych_backend.runtime.device import loading

        return loading.load_chain(repository, manifest, graphs, item_shape, settings)
    paths = [layout.graph_path(repository, manifest.name, graph) for graph in graphs]
    return OnnxGraph(paths, settings.threads)


def load_encoder(repository: Path, manifest: Manifest, settings: Settings) -> Encoder:
    if _on_device(manifest, "encoder"):
        from triptych_backend.runtime.device import loading

        return loading.load_encoder(repository, manifest, settings)
    return OnnxEncoder(layout.graph_path(repository, manifest.name, "encoder"), settings.threads)


def _on_device(manifest: Manifest, graph: str) -> bool:
    if manifest.runtime not in RUNTIMES:
        raise TriptychError(
            f"{manifest.name} needs the runtime {quote(manifest.runtime)}; upgrade Triptych"
        )
    return layout.runtime_of(manifest, graph) != "onnxruntime"
