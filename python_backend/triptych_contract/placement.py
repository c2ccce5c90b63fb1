"""How many processes a stage has, and which GPUs each of them sees."""

from collections.abc import Sequence

from triptych_contract import layout
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import Manifest
from triptych_contract.settings import Settings

# How each stage's settings begin.
_WORDS = {
    layout.PREPROCESS: "preprocess",
    layout.VISION_ENCODER: "vision",
    layout.PROJECTION: "projection",
    layout.LANGUAGE_MODEL: "language",
    layout.POOLING: "pooling",
    layout.ENCODE: "encode",
}


def instances(settings: Settings, role: str) -> int:
    count: int = getattr(settings.placement, f"{_WORDS[role]}_instances")
    return count


def gpus_for(
    settings: Settings, role: str, instance: int, visible: Sequence[str]
) -> Sequence[str] | None:
    """Its share of the `visible` GPUs, or None where it starts at the first one anyway."""
    key = f"{_WORDS[role]}_device"
    if not hasattr(settings.placement, key):
        return None
    count = 1
    if role == layout.LANGUAGE_MODEL:
        count = settings.parallel.ranks - settings.parallel.remote_ranks
    first = getattr(settings.placement, key)
    if settings.placement.spread_instances:
        first += instance * count
    if first == 0:
        return None
    if first + count > len(visible):
        raise TriptychError(
            f"{key} puts instance {instance} on GPU {first + count - 1}, counting from 0, and "
            f"this machine shows {len(visible)}"
        )
    return visible[first : first + count]


def check_ranks(manifest: Manifest, settings: Settings) -> None:
    """What can be told without the network's own sizes."""
    parallel = settings.parallel
    if parallel.ranks == 1 and not parallel.remote_ranks:
        return
    if not manifest.generates or manifest.language.reads_source:
        raise TriptychError(
            f"{manifest.name} cannot be split across ranks: only GPT-2, OPT and Llama-style "
            "decoders can. Use more instances or replicas"
        )
    if not layout.runtime_of(manifest, "language_model").pages_cache:
        raise TriptychError(
            f"tensor_parallel and pipeline_parallel need --runtime torch, and {manifest.name} is "
            f"for {manifest.runtime}"
        )
    if parallel.ranks == 1 or parallel.remote_ranks > parallel.ranks:
        raise TriptychError(
            f"remote_ranks is {parallel.remote_ranks}, and tensor_parallel times "
            f"pipeline_parallel only {parallel.ranks}"
        )
    if parallel.remote_ranks and settings.placement.language_instances > 1:
        raise TriptychError("remote_ranks needs language_instances=1, since they meet at one port")
