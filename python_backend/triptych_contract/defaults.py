"""The defaults that depend on an export's runtime and device.

They are worked out whenever an export is loaded, so that a better one reaches stored exports too.
"""

from triptych_contract import layout
from triptych_contract.manifest import EncoderManifest, GeneratorManifest, Manifest
from triptych_contract.settings import Batching, Choices, Settings
from triptych_contract.step_shapes import buckets

_CPU_ENCODER = {"max_batch_sequences": 64, "max_batch_tokens": 512}
_GPU_ENCODER = {"max_batch_sequences": 256, "max_batch_tokens": 16384}
_PAGED_GPU = {
    "max_batch_sequences": 256,
    "max_batch_tokens": 2048,
    "max_mixed_prefill_tokens": 2048,
}
# The rest are for a device's cache of slots, which has a whole context for each sequence.
_SLOTS_GPU = {"max_batch_tokens": 1024, "max_mixed_prefill_tokens": 1024}
_MOST_GPU_SLOTS = 64
_SLOTS_SHARE_OF_GPU = 0.25
_UNKNOWN_DEVICE_CACHE_BYTES = 7 * 2**30
# Below this, every slot counts: the published captions are made with five beams.
_FEW_SLOTS = 8


def default_settings(manifest: Manifest) -> Settings:
    """An engine's own limits come before any default."""
    return Settings().changed({**_for_runtime(manifest), **manifest.build.engine_limits})


def has_device_slots(manifest: Manifest) -> bool:
    """Whether its language model's cache is allocated whole, with a slot for each sequence."""
    if not manifest.generates:
        return False
    runtime = layout.runtime_of(manifest, "language_model")
    return runtime.uses_gpu and (manifest.language.reads_source or not runtime.pages_cache)


def _is_for_gpu(manifest: Manifest) -> bool:
    return bool(manifest.build.gpu) or manifest.runtime_spec.builds_engines


def _for_runtime(manifest: Manifest) -> Choices:
    for_gpu = _is_for_gpu(manifest)
    if isinstance(manifest, EncoderManifest):
        return _GPU_ENCODER if for_gpu else _CPU_ENCODER
    if not manifest.generates:
        return {}
    if has_device_slots(manifest):
        return {"max_batch_sequences": _num_slots(manifest), **(_SLOTS_GPU if for_gpu else {})}
    return _PAGED_GPU if for_gpu else {}


def _num_slots(manifest: GeneratorManifest) -> int:
    spec, gpu_bytes = manifest.language, manifest.build.gpu_bytes
    if gpu_bytes:
        cache_bytes, most = int(_SLOTS_SHARE_OF_GPU * gpu_bytes), _MOST_GPU_SLOTS
    else:
        cache_bytes, most = _UNKNOWN_DEVICE_CACHE_BYTES, Batching.max_batch_sequences
    value_bytes = 2 if _is_for_gpu(manifest) else 4
    fitting = cache_bytes // (value_bytes * spec.cached_values * spec.context_tokens)
    counts = [*range(1, _FEW_SLOTS), *buckets(most)]
    return max((count for count in counts if count <= fitting), default=1)
