"""Putting an export's networks on the device."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from triptych_backend.runtime.device.decoder import DeviceDecoder
from triptych_backend.runtime.device.encoders import TensorRtEncoder, TorchEncoder
from triptych_backend.runtime.device.graph import DeviceGraph, ImageNetwork
from triptych_backend.runtime.device.grid_graph import (
    DeviceGridGraph,
    TensorRtGridGraph,
    TorchGridGraph,
)
from triptych_backend.runtime.device.hardware import Device, gpu_name, open_device
from triptych_backend.runtime.device.step import LanguageNetwork
from triptych_backend.runtime.device.tensorrt_engine import Engine, TensorRtEngine, rebuild_advice
from triptych_backend.runtime.device.tensorrt_networks import (
    TensorRtImageNetwork,
    TensorRtLanguageNetwork,
)
from triptych_backend.runtime.device.torch_networks import TorchImageNetwork, TorchLanguageNetwork
from triptych_contract import layout
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import Manifest
from triptych_contract.settings import Settings
from triptych_contract.step_shapes import EncoderShapes, StepShapes

_log = logging.getLogger(__name__)
# Where there is no GPU, the gate runs the engines' ONNX files in their place.
OpenEngine = Callable[[Path, Manifest, Device], Engine]


def load_decoder(
    repository: Path,
    manifest: Manifest,
    settings: Settings,
    open_engine: OpenEngine = TensorRtEngine,
) -> DeviceDecoder:
    path = layout.graph_path(repository, manifest.name, "language_model")
    shapes = StepShapes(manifest.language, settings)
    with on_the_device(manifest, settings) as device:
        network: LanguageNetwork
        if layout.runtime_of(manifest, "language_model") == "tensorrt":
            _check_profiles(manifest, shapes)
            engine = open_engine(path.with_suffix(layout.ENGINE_SUFFIX), manifest, device)
            network = TensorRtLanguageNetwork(engine, shapes, device)
        else:
            network = TorchLanguageNetwork(path.with_suffix(layout.MODULE_SUFFIX), device)
        table = np.load(path.with_name(layout.TOKEN_EMBEDDINGS_FILE))
        encoder = None
        if manifest.language.reads_source:
            encoder = _grid_graph(repository, manifest, "source_encoder", device, open_engine)
        return DeviceDecoder(
            network, table, manifest.language, shapes, device, encoder, settings.prefix_cache_bytes
        )


def load_grid_graph(
    repository: Path,
    manifest: Manifest,
    graph: str,
    settings: Settings,
    open_engine: OpenEngine = TensorRtEngine,
) -> DeviceGridGraph:
    with on_the_device(manifest, settings) as device:
        return _grid_graph(repository, manifest, graph, device, open_engine)


def _grid_graph(
    repository: Path, manifest: Manifest, graph: str, device: Device, open_engine: OpenEngine
) -> DeviceGridGraph:
    path = layout.graph_path(repository, manifest.name, graph)
    if manifest.runtime == "torch":
        return TorchGridGraph(path.with_suffix(layout.MODULE_SUFFIX), device)
    engine = open_engine(path.with_suffix(layout.ENGINE_SUFFIX), manifest, device)
    return TensorRtGridGraph(engine, layout.GRID_GRAPH_OUTPUTS[graph], device)


def load_graphs(
    repository: Path,
    manifest: Manifest,
    role: str,
    settings: Settings,
    open_engine: OpenEngine = TensorRtEngine,
) -> DeviceGraph:
    spec, graphs = layout.stages(manifest)[role].inputs[0], layout.graphs_in(manifest, role)
    return load_chain(repository, manifest, graphs, spec.dims[1:], settings, open_engine)


def load_chain(
    repository: Path,
    manifest: Manifest,
    graphs: Sequence[str],
    item_shape: Sequence[int],
    settings: Settings,
    open_engine: OpenEngine = TensorRtEngine,
) -> DeviceGraph:
    def load(graph: str) -> ImageNetwork:
        path = layout.graph_path(repository, manifest.name, graph)
        if manifest.runtime == "tensorrt":
            engine = open_engine(path.with_suffix(layout.ENGINE_SUFFIX), manifest, device)
            return TensorRtImageNetwork(engine, layout.IMAGE_GRAPH_TENSORS[graph], device)
        return TorchImageNetwork(path.with_suffix(layout.MODULE_SUFFIX), device)

    with on_the_device(manifest, settings) as device:
        return DeviceGraph(list(map(load, graphs)), item_shape, device, layout.max_batch(manifest))


def load_encoder(
    repository: Path,
    manifest: Manifest,
    settings: Settings,
    open_engine: OpenEngine = TensorRtEngine,
) -> TensorRtEncoder | TorchEncoder:
    path = layout.graph_path(repository, manifest.name, "encoder")
    with on_the_device(manifest, settings) as device:
        if manifest.runtime == "torch":
            return TorchEncoder(path.with_suffix(layout.CHECKPOINT_SUFFIX), manifest, device)
        # A batch past the engine's own limits is run in parts.
        built = EncoderShapes(manifest.language, Settings().changed(manifest.settings))
        wanted = EncoderShapes(manifest.language, settings).context
        _check_limit(manifest, "max_encoder_tokens", wanted, built.context)
        engine = open_engine(path.with_suffix(layout.ENGINE_SUFFIX), manifest, device)
        return TensorRtEncoder(engine, built, device)


@contextmanager
def on_the_device(manifest: Manifest, settings: Settings) -> Iterator[Device]:
    if manifest.runtime == "torch" and manifest.build.gpu and not gpu_name():
        _log.warning("%s was exported on a GPU and sees none, so runs on the CPU", manifest.name)
    gc.collect()  # Captured steps lie in reference cycles, and the gate loads try after try.
    device = open_device(settings)
    try:
        with device.active():
            yield device
            device.mark()()
    except torch.OutOfMemoryError as error:
        raise TriptychError(
            f"{manifest.name} does not fit in the GPU's free memory; the cache takes less with a "
            f"lower max_batch_sequences (now {settings.max_batch_sequences})"
        ) from error


def _check_profiles(manifest: Manifest, shapes: StepShapes) -> None:
    built = StepShapes(manifest.language, Settings().changed(manifest.settings))
    _check_limit(manifest, "max_batch_sequences", shapes.lines, built.lines)
    _check_limit(manifest, "max_batch_tokens", shapes.chunk_columns, built.chunk_columns)


def _check_limit(manifest: Manifest, key: str, wanted: int, most: int) -> None:
    if wanted > most:
        raise TriptychError(
            f"the engines of {manifest.name} take {key} up to {most}; "
            f"{rebuild_advice(manifest)} --set {key}={wanted}"
        )
