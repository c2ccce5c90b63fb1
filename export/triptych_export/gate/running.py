"""The gate's own side: an export's graphs, driven as the server drives them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL.Image import Image

from triptych_backend.arrays import Floats
from triptych_backend.inputs.families.base import ChainedGraphs
from triptych_backend.inputs.families.registry import image_processor
from triptych_backend.inputs.images import to_pixel_values
from triptych_backend.inputs.request import Inputs
from triptych_backend.runtime.device.hardware import gpu_name
from triptych_backend.runtime.loading import Loader
from triptych_backend.runtime.matching import MatchingNetworks
from triptych_backend.runtime.protocol import EncoderRunner, Export, Graph
from triptych_backend.runtime.tensorrt.runtime import TensorRtRuntime
from triptych_backend.stages.instructed_projection import InstructedProjectionStage
from triptych_contract import layout
from triptych_contract.manifest import Manifest, VisionSpec
from triptych_contract.serving import settings_for
from triptych_contract.vision_families import Projection, vision_family_of
from triptych_export.engines.simulation import SimulatedEngine
from triptych_export.progress import track

# What a Q-Former that reads the prompt is given with each of the gate's images.
INSTRUCTION = "Question: what is in this picture, and what colour is it? Answer:"


def loader(repository: Path, manifest: Manifest, **changes: int) -> Loader:
    """With the export's own settings. With no GPU, an engine's ONNX file runs in its place."""
    settings = settings_for(manifest, {"remote_ranks": 0, **changes})
    stand_in = None if gpu_name() else TensorRtRuntime(SimulatedEngine)
    return Loader(Export(repository, manifest, settings), stand_in)


def image_graphs(repository: Path, manifest: Manifest) -> list[Graph]:
    roles = (layout.VISION_ENCODER, layout.PROJECTION)
    load = loader(repository, manifest)
    return [load.stage_graphs(role) for role in roles if role in layout.stages(manifest)]


def image_rows(repository: Path, manifest: Manifest, images: Sequence[Image]) -> list[Floats]:
    """Each picture as the language model receives it."""
    assert manifest.vision
    processor = image_processor(manifest.vision)
    load = loader(repository, manifest)
    encode = processor.load_encoder(load)
    project = _projection(load, manifest.vision)
    no_options = Inputs({}, load.export.settings)
    image_embeds = []
    for group in track(in_groups(images), "Running the exported vision encoder"):
        image_embeds += project(encode([processor.preprocess(one, no_options) for one in group]))
    return image_embeds


def _projection(load: Loader, vision: VisionSpec) -> Callable[[list[Floats]], list[Floats]]:
    projection = vision_family_of(vision).projection
    if projection is Projection.IN_ENCODER:
        return list
    if projection is Projection.LINEAR:
        return ChainedGraphs(load, layout.PROJECTION)
    stage = InstructedProjectionStage(load)
    return lambda images: [stage.project(features, INSTRUCTION) for features in images]


def in_groups(images: Sequence[Image]) -> list[list[Image]]:
    """One alone and the rest together, since batches take other kernels."""
    starts = range(1, len(images), layout.MAX_BATCH_IMAGES)
    return [list(images[a:b]) for a, b in pairwise([0, *starts, len(images)])]


def through(
    graphs: Sequence[Graph], images: Sequence[Image], vision: VisionSpec
) -> Iterator[Floats]:
    for group in track(in_groups(images), "Running the exported vision encoder"):
        batch = np.stack([to_pixel_values(one, vision.pixels) for one in group])
        for graph in graphs:
            batch = graph(batch)
        yield batch


def matching_networks(repository: Path, manifest: Manifest) -> MatchingNetworks:
    assert manifest.vision
    return MatchingNetworks(loader(repository, manifest).grid_graph, manifest.vision.rows_per_image)


def encoder(repository: Path, manifest: Manifest) -> EncoderRunner:
    return loader(repository, manifest).encoder()
