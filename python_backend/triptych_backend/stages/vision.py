"""`NAME_vision_encoder` and `NAME_projection`: graphs run on the batches that Triton forms."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from triptych_backend.arrays import Tensors
from triptych_backend.context import Context
from triptych_backend.inputs.families.base import ChainedGraphs, ImageGraphs
from triptych_backend.inputs.families.registry import image_processor
from triptych_backend.runtime.loading import Loader
from triptych_backend.stages.image_cache import ImageCache
from triptych_contract import layout
from triptych_contract.errors import NotFinite, RequestError
from triptych_contract.tensors import CACHE_SALT


class GraphStage:
    """Runs its graphs in a row, so that the tower's large output never leaves the process."""

    def __init__(self, context: Context, role: str) -> None:
        stage = layout.stages(context.manifest)[role]
        (self._input,), (self._output,) = stage.inputs, stage.outputs
        self._forward = _load(context, role)
        self._forward.warm_up()  # Before Triton says ready.
        self._cache = None
        cache_bytes = context.settings.caches.image_cache_bytes
        if role == layout.VISION_ENCODER and cache_bytes:
            self._cache = ImageCache(self._forward, cache_bytes)

    def metrics(self) -> dict[str, int]:
        return self._forward.metrics() | (self._cache.metrics() if self._cache else {})

    def run(self, requests: Sequence[Tensors]) -> list[Tensors | RequestError]:
        batches = [request[self._input.name] for request in requests]
        items = [item for batch in batches for item in batch]
        salts = [
            request[CACHE_SALT].item() if CACHE_SALT in request else b""
            for request, batch in zip(requests, batches, strict=True)
            for _ in batch
        ]
        rows = iter(self._cache(items, salts) if self._cache else self._forward(items))
        return [
            {self._output.name: part}
            if np.isfinite(part).all()
            else NotFinite(f"{self._output.name} came out as NaN or infinity")
            for part in (np.stack([*islice(rows, len(batch))]) for batch in batches)
        ]


def _load(context: Context, role: str) -> ImageGraphs:
    loader = Loader(context.export)
    if role == layout.PROJECTION:
        return ChainedGraphs(loader, role)
    assert context.manifest.vision
    return image_processor(context.manifest.vision).load_encoder(loader)
