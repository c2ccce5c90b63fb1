"""The runtime that an export is for: choosing it, its default settings, and writing its files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from triptych_backend.runtime.device.hardware import gpu_name
from triptych_contract import grid_shapes, layout
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import Build, Manifest
from triptych_contract.settings import Settings
from triptych_contract.step_shapes import EncoderShapes, StepShapes, buckets
from triptych_export.engines.building import Range, build_engine, installed_tensorrt
from triptych_export.graphs.cpu import CpuLowering
from triptych_export.graphs.description import GraphSpec, Precision
from triptych_export.graphs.tensorrt import TensorRtLowering
from triptych_export.progress import say
from triptych_models import saved

PRECISIONS = {
    "onnxruntime": ("fp32", "int8"),
    "torch": ("fp32", "fp16", "bf16"),
    "tensorrt": ("fp32", "fp16", "bf16", "int8"),
}
_GPU_SEQUENCES = 64
_GPU_BATCH_TOKENS = 1024
_CACHE_SHARE_OF_GPU = 0.25
_UNKNOWN_DEVICE_CACHE_BYTES = 7 * 2**30
_HOST_CACHE_BYTES = 2 * 2**30
# Below this, every slot counts: the published captions are made with five beams.
_FEW_SEQUENCES = 8
_PAGES_AT_ONCE = 4
_CPU_ENCODER = {"max_batch_sequences": 64, "max_batch_tokens": 512}
_GPU_ENCODER = {"max_batch_sequences": 256, "max_batch_tokens": 16384, "max_encoder_tokens": 8192}


@dataclass(frozen=True)
class Target:
    runtime: str
    build: Build

    def __str__(self) -> str:
        return f"{self.build.tensorrt or self.runtime} on {self.build.gpu or 'the CPU'}"


def settings_for(manifest: Manifest, given: Mapping[str, int]) -> dict[str, int]:
    """What to store. An engine's limits always are, so that they outlive our defaults."""
    spec, for_gpu = manifest.language, manifest.build.gpu or manifest.runtime == "tensorrt"
    given = {
        key: value for key, value in given.items() if key != "context_tokens"
    }  # It is in spec.
    if manifest.encoder:
        return {**(_GPU_ENCODER if for_gpu else _CPU_ENCODER), **given}
    if manifest.matching:
        return dict(given)
    values_per_token = 2 * spec.layers * spec.heads * spec.head_size
    # A page's answer reserves a whole context, and seldom fills a quarter of it.
    least = spec.context_tokens * (_PAGES_AT_ONCE if manifest.tiling else 1)
    fitting = _HOST_CACHE_BYTES // (4 * values_per_token)
    usual = Settings.cache_tokens
    tokens = max(least, min(usual, fitting) if manifest.runtime == "onnxruntime" else usual)
    host = {"cache_tokens": tokens} if tokens != usual else {}
    if manifest.runtime == "onnxruntime":
        return {**host, **given}
    # A device's cache has a whole context for each sequence.
    room, most = _UNKNOWN_DEVICE_CACHE_BYTES, Settings.max_batch_sequences
    if manifest.build.gpu:
        room = int(_CACHE_SHARE_OF_GPU * torch.cuda.get_device_properties().total_memory)
        most = _GPU_SEQUENCES
    fit = room // ((2 if for_gpu else 4) * values_per_token * spec.context_tokens)
    sequences = max(n for n in (1, *range(_FEW_SEQUENCES), *buckets(most)) if n <= max(1, fit))
    if not for_gpu:
        return {**host, **({"max_batch_sequences": sequences} if sequences < most else {}), **given}
    sequences = given.get("max_batch_sequences", sequences)
    return {
        "max_batch_sequences": sequences,
        "max_batch_tokens": _GPU_BATCH_TOKENS,
        "max_mixed_prefill_tokens": _GPU_BATCH_TOKENS,
        "cache_tokens": sequences * spec.context_tokens,
        **given,
    }


def candidates(runtime: str, precision: str) -> list[Target]:
    """The runtimes to try, fastest first."""
    gpu = gpu_name()
    if runtime == "auto":
        names = ["tensorrt", "torch", "onnxruntime"] if gpu else ["onnxruntime"]
    else:
        names = [runtime]
    if not (able := [name for name in names if precision in ("auto", *PRECISIONS[name])]):
        others = " or ".join(name for name in PRECISIONS if precision in PRECISIONS[name])
        raise TriptychError(
            f"--precision '{precision}' is not available on {names[0]}, which has "
            f"{', '.join(PRECISIONS[names[0]])}; it needs --runtime {others}"
        )
    found: list[Target] = []
    for name in able[:2]:
        if name != "tensorrt":
            return [*found, Target(name, Build(gpu if name == "torch" else None))]
        try:
            found.append(Target(name, Build(gpu, installed_tensorrt(gpu))))
        except TriptychError as error:
            if runtime != "auto":
                raise
            say(f"Not using TensorRT. {error}")
    return found


def engine_ranges(manifest: Manifest, graph: str) -> list[Range]:
    """An engine's profiles, from the export's limits."""
    settings = Settings().changed(manifest.settings)
    if graph == "encoder":
        return [*EncoderShapes(manifest.language, settings).profiles()]
    if graph in layout.GRID_GRAPH_OUTPUTS:
        queries = manifest.vision.rows_per_image if manifest.vision else 0
        return [*grid_shapes.profiles(manifest.language.context_tokens, queries)]
    if graph != "language_model":
        return [[{"images": count} for count in (1, 2, layout.max_batch(manifest))]]
    shapes = StepShapes(manifest.language, settings)
    return [[shapes.sizes(shape) for shape in profile] for profile in shapes.profiles()]


def write_graph(
    spec: GraphSpec, precision: Precision, repository: Path, manifest: Manifest
) -> None:
    path = layout.graph_path(repository, manifest.name, spec.name)
    runtime = layout.runtime_of(manifest, spec.name)
    if runtime == "onnxruntime":
        CpuLowering.write(spec, path, precision)
    elif runtime == "torch":
        say(f"Writing {spec.name} ({precision.label})")
        path = path.with_suffix(layout.MODULE_SUFFIX)
        saved.save(spec.network.module, spec.network.weight, precision.floats, path)
    else:
        TensorRtLowering.write(spec, path, precision)
        build_for(manifest, spec.name, path, precision)


def build_for(manifest: Manifest, graph: str, path: Path, precision: Precision) -> None:
    build_engine(path, engine_ranges(manifest, graph), precision.floats == "fp32", manifest.build)
