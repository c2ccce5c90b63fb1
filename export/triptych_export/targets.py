"""The runtime that an export is for: choosing it, its default settings, and writing its files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from triptych_backend.runtime.device.hardware import gpu_name
from triptych_contract import grid_shapes, layout
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import Build, LanguageSpec, Manifest
from triptych_contract.runtimes import ONNX_RUNTIME, RUNTIMES, TENSORRT, TORCH
from triptych_contract.settings import Settings
from triptych_contract.step_shapes import EncoderShapes, StepShapes, buckets
from triptych_export.engines.building import Range, build_engine, installed_tensorrt
from triptych_export.lowering.cpu import CpuLowering
from triptych_export.lowering.description import GraphSpec, Precision
from triptych_export.lowering.tensorrt import TensorRtLowering
from triptych_export.progress import say
from triptych_models import saved

_PAGED_GPU = {
    "max_batch_sequences": 256,
    "max_batch_tokens": 2048,
    "max_mixed_prefill_tokens": 2048,
}
# The next six are for a device's cache of slots, which has a whole context for each sequence.
# Some models state a context of 131,072.
_USUAL_ENGINE_CONTEXT = 8192
_GPU_SLOTS = 64
_GPU_SLOT_BATCH_TOKENS = 1024
_SLOTS_SHARE_OF_GPU = 0.25
_UNKNOWN_DEVICE_CACHE_BYTES = 7 * 2**30
# Below this, every slot counts: the published captions are made with five beams.
_FEW_SEQUENCES = 8
_CPU_ENCODER = {"max_batch_sequences": 64, "max_batch_tokens": 512}
_GPU_ENCODER = {"max_batch_sequences": 256, "max_batch_tokens": 16384, "max_encoder_tokens": 8192}


@dataclass(frozen=True)
class Target:
    """With `pages_if_possible`, a language model that can be paged is left to the torch runtime."""

    runtime: str
    build: Build
    pages_if_possible: bool = False

    def __str__(self) -> str:
        return f"{self.build.tensorrt or self.runtime} on {self.build.gpu or 'the CPU'}"

    def language_runtime(self, spec: LanguageSpec) -> str | None:
        """For a model that generates: its language model's runtime, if that is another."""
        return TORCH.name if self.pages_if_possible and not spec.reads_source else None


def usual_context(manifest: Manifest) -> int:
    """The checkpoint's own, except in an engine."""
    context = manifest.language.context_tokens
    if layout.runtime_of(manifest, "language_model").builds_engines:
        return min(context, _USUAL_ENGINE_CONTEXT)
    return context


def settings_for(manifest: Manifest, given: Mapping[str, int]) -> dict[str, int]:
    """What to store. An engine's limits always are, so that they outlive our defaults."""
    for_gpu = bool(manifest.build.gpu) or manifest.runtime_spec.builds_engines
    # The context is in the manifest's own field.
    given = {key: value for key, value in given.items() if key != "context_tokens"}
    if manifest.encoder:
        return {**(_GPU_ENCODER if for_gpu else _CPU_ENCODER), **given}
    runtime = layout.runtime_of(manifest, "language_model")
    if manifest.matching or not runtime.uses_gpu:
        return given
    if runtime.pages_cache and not manifest.language.reads_source:
        return {**(_PAGED_GPU if for_gpu else {}), **given}
    return {**_slot_settings(manifest, for_gpu), **given}


def _slot_settings(manifest: Manifest, for_gpu: bool) -> dict[str, int]:
    spec = manifest.language
    cache_bytes, most = _UNKNOWN_DEVICE_CACHE_BYTES, Settings.max_batch_sequences
    if manifest.build.gpu:
        cache_bytes = int(_SLOTS_SHARE_OF_GPU * torch.cuda.get_device_properties().total_memory)
        most = _GPU_SLOTS
    fit = cache_bytes // ((2 if for_gpu else 4) * spec.cached_values * spec.context_tokens)
    sequences = max(n for n in (1, *range(_FEW_SEQUENCES), *buckets(most)) if n <= max(1, fit))
    if not for_gpu:
        return {"max_batch_sequences": sequences} if sequences < most else {}
    return {
        "max_batch_sequences": sequences,
        "max_batch_tokens": _GPU_SLOT_BATCH_TOKENS,
        "max_mixed_prefill_tokens": _GPU_SLOT_BATCH_TOKENS,
    }


def candidates(runtime: str, precision: str) -> list[Target]:
    """The runtimes to try, fastest first."""
    gpu = gpu_name()
    if runtime == "auto":
        wanted = [TENSORRT, TORCH, ONNX_RUNTIME] if gpu else [ONNX_RUNTIME]
    else:
        wanted = [RUNTIMES[runtime]]
    able = [one for one in wanted if precision in ("auto", *one.precisions)]
    if not able:
        others = " or ".join(one.name for one in RUNTIMES.values() if precision in one.precisions)
        raise TriptychError(
            f"--precision '{precision}' is not available on {wanted[0].name}, which has "
            f"{', '.join(wanted[0].precisions)}; it needs --runtime {others}"
        )
    pages = runtime == "auto" and TORCH in able
    found: list[Target] = []
    for one in able[:2]:
        if not one.builds_engines:
            return [*found, Target(one.name, Build(gpu if one.uses_gpu else None))]
        try:
            found.append(Target(one.name, Build(gpu, installed_tensorrt(gpu)), pages))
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
    if runtime.stores_modules:
        say(f"Writing {spec.name} ({precision.label})")
        path = path.with_suffix(layout.MODULE_SUFFIX)
        saved.save(spec.network.module, spec.network.weight, precision.floats, path)
    elif runtime.builds_engines:
        TensorRtLowering.write(spec, path, precision)
        build_for(manifest, spec.name, path, precision)
    else:
        CpuLowering.write(spec, path, precision)


def build_for(manifest: Manifest, graph: str, path: Path, precision: Precision) -> None:
    build_engine(path, engine_ranges(manifest, graph), precision.floats == "fp32", manifest.build)
