"""`NAME_vision_encoder` and `NAME_projection`: graphs run on the batches that Triton forms."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from triptych_backend.arrays import Tensors
from triptych_backend.context import Context
from triptych_backend.runtime.loading import Loader
from triptych_backend.stages.image_cache import ImageCache, OnItems
from triptych_backend.stages.page_encoder import PageEncoder
from triptych_contract import layout
from triptych_contract.errors import NotFinite, RequestError
from triptych_contract.tensors import CACHE_SALT


class GraphStage:
    """Runs its graphs in a row, so that the tower's large output never leaves the process."""

    def __init__(self, context: Context, role: str) -> None:
        stage = layout.stages(context.manifest)[role]
        (self._input,), (self._output,) = stage.inputs, stage.outputs
        self._pages: PageEncoder | None = None
        self._forward = self._load(context, role)
        self._cache = None
        if role == layout.VISION_ENCODER and (size := context.settings.caches.image_cache_bytes):
            self._cache = ImageCache(self._forward, size)

    def metrics(self) -> dict[str, int]:
        batches = {"page_batches_total": self._pages.num_batches} if self._pages else {}
        return batches | (self._cache.metrics() if self._cache else {})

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

    def _load(self, context: Context, role: str) -> OnItems:
        manifest, loader = context.manifest, Loader(context.export)
        assert manifest.vision
        if self._input == layout.PAGE:
            # Not warmed: a device has run them in capturing, and a page takes the CPU seconds.
            self._pages = PageEncoder(loader.chain, manifest.vision)
            return self._pages
        graph = loader.stage_graphs(role)
        graph(np.zeros([abs(size) for size in self._input.dims], np.float32))  # Warm before ready.
        if manifest.tiling:  # Pages differ in their rows.
            return lambda items: [graph(item[None])[0] for item in items]
        return lambda items: list(graph(np.stack(items)))
