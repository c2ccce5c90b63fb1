"""How large a language model's cache is."""

import os
import re
from pathlib import Path

import psutil

from triptych_backend.runtime.cache_ops import BLOCK_SIZE, blocks_for
from triptych_backend.runtime.protocol import Export
from triptych_contract import layout
from triptych_contract.settings import LANGUAGE_MODELS_VARIABLE, LEAST_CACHE_TOKENS, Settings

# Of the memory that is free once the weights are loaded. A host's is shared with more programs.
HOST_SHARE = 0.25
GPU_SHARE = 0.6
_PREFIX_CACHE_BYTES = 128 * 2**20
_GPU_STAGE_BYTES = 3 * 2**29  # Beside its weights: a CUDA context, and its graphs' buffers.
# cgroup v2, then v1: the file with the limit, the file with the use, and its line for memory that
# cannot be reclaimed.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def free_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Within a container's limit, which the machine's own figure knows nothing of."""
    free: int = psutil.virtual_memory().available
    for limit_file, use_file, key in _CGROUP_FILES:
        try:
            limit = int((cgroup / limit_file).read_text())
            used = re.findall(rf"^{key} (\d+)$", (cgroup / use_file).read_text(), re.MULTILINE)
        except (OSError, ValueError):  # There is no such cgroup, or its limit is "max".
            continue
        free = min(free, limit - sum(map(int, used)))
    return free


def cache_blocks(export: Export, token_bytes: int, available_bytes: float) -> int:
    """`available_bytes` is for all of the server's language models, which divide it equally."""
    settings = export.settings
    tokens = settings.caches.cache_tokens
    if not tokens:
        models = int(os.environ.get(LANGUAGE_MODELS_VARIABLE, 1))
        instances = (
            1 if settings.placement.spread_instances else settings.placement.language_instances
        )
        fitting = int(available_bytes / (models * instances * token_bytes))
        whole_context = blocks_for(export.context_tokens) * BLOCK_SIZE
        useful = settings.batching.max_batch_sequences * whole_context
        tokens = min(useful, max(fitting, min(export.context_tokens, LEAST_CACHE_TOKENS)))
    return blocks_for(tokens)


def vision_gpu_bytes(export: Export) -> int:
    """What a vision stage on the language model's GPU needs. It may not have loaded yet."""
    settings = export.settings
    if (
        not export.manifest.vision
        or settings.placement.vision_device != settings.placement.language_device
    ):
        return 0
    folder = layout.version_folder(export.repository, export.manifest.name, layout.VISION_ENCODER)
    files = [*folder.glob(f"*{layout.ENGINE_SUFFIX}"), *folder.glob("*.safetensors")]
    return settings.placement.vision_instances * (
        _GPU_STAGE_BYTES + sum(one.stat().st_size for one in files)
    )


def prefix_blocks(settings: Settings, token_bytes: int, default: int | None = None) -> int:
    """How many blocks may be kept for prefixes alone. `default` replaces the usual size."""
    if settings.caches.prefix_cache_bytes is not None:
        return settings.caches.prefix_cache_bytes // (BLOCK_SIZE * token_bytes)
    return _PREFIX_CACHE_BYTES // (BLOCK_SIZE * token_bytes) if default is None else default
