"""`NAME_vision_encoder` and `NAME_projection`: graphs run on the batches that Triton forms."""

from collections.abc import Sequence

import numpy as np

from triptych_backend.arrays import Tensors
from triptych_backend.runtime.loading import load_stage_graphs
from triptych_backend.stages.context import Context
from triptych_backend.stages.image_cache import ImageCache
from triptych_contract import layout
from triptych_contract.errors import InternalError, RequestError


class GraphStage:
    """Runs its graphs in a row, so that the tower's large output never leaves the process."""

    def __init__(self, context: Context, role: str) -> None:
        stage = layout.stages(context.manifest)[role]
        (self._input,), (self._output,) = stage.inputs, stage.outputs
        self._forward = load_stage_graphs(
            context.repository, context.manifest, role, context.settings
        )
        self._forward(np.zeros((1, *self._input.dims[1:]), np.float32))  # Warm before ready.
        self._cache = None
        if role == layout.VISION_ENCODER and (size := context.settings.image_cache_bytes):
            self._forward = self._cache = ImageCache(self._forward, size)

    def metrics(self) -> dict[str, int]:
        return self._cache.metrics() if self._cache else {}

    def run(self, requests: Sequence[Tensors]) -> list[Tensors | RequestError]:
        batches = [request[self._input.name] for request in requests]
        ends = np.cumsum([len(batch) for batch in batches])
        return [
            {self._output.name: part}
            if np.isfinite(part).all()
            else InternalError(f"{self._output.name} came out as NaN or infinity")
            for part in np.split(self._forward(np.concatenate(batches)), ends[:-1])
        ]
