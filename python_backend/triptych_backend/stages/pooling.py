"""`NAME_pooling`: hidden states -> vectors."""

from collections.abc import Callable, Sequence

import numpy as np

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.stages.context import Context
from triptych_backend.stages.inputs import Inputs
from triptych_contract.errors import InvalidRequest, RequestError
from triptych_contract.tensors import POOLED, POOLINGS

# Each takes one item's states [tokens, width] and gives its rows.
_METHODS: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda states: states[:1],
    "last": lambda states: states[-1:],
    "mean": lambda states: states.mean(0, np.float64, keepdims=True).astype(np.float32),
    "all": lambda states: states,
}


class PoolingStage:
    def __init__(self, context: Context) -> None:
        self._settings = context.settings

    def run(self, requests: Sequence[Tensors]) -> list[Tensors | RequestError]:
        return [{POOLED.name: self._pool(Inputs(one, self._settings))} for one in requests]

    def _pool(self, inputs: Inputs) -> Floats:
        method = _METHODS[inputs.choice("hidden_pooling", "", POOLINGS)]
        states = inputs.floats("hidden_states", (-1, -1))
        lengths = inputs.tensors["hidden_lengths"].astype(np.int64)
        if lengths.sum() != len(states) or lengths.min() < 1:
            raise InvalidRequest(
                "hidden_lengths must be positive and add up to hidden_states' rows"
            )
        rows = np.concatenate([method(item) for item in np.split(states, lengths.cumsum()[:-1])])
        if inputs.flag("hidden_normalize"):
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return rows
