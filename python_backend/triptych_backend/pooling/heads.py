"""What follows pooling: the projector or the classifier, the cut, and the activation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from triptych_backend.arrays import Floats
from triptych_contract import layout
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import Manifest
from triptych_contract.pooler import Dense, PoolerSpec

_ROUNDINGS = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
_erf = np.vectorize(math.erf, [np.float32])


def _sigmoid(x: Floats) -> Floats:
    shares: Floats = np.exp(-np.logaddexp(0, -x))
    return shares


def _softmax(x: Floats) -> Floats:
    weights = np.exp(x - x.max(-1, keepdims=True))
    shares: Floats = weights / weights.sum(-1, keepdims=True)
    return shares


ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softmax": _softmax,
    "tanh": np.tanh,
}


def unit_length(rows: Floats) -> Floats:
    scaled: Floats = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return scaled


@dataclass(frozen=True)
class Finish:
    """One request's choices. `activate` means unit length for vectors."""

    classify: bool = False
    activate: bool = True
    columns: list[int] | None = None
    dimensions: int | None = None


class Heads:
    def __init__(self, spec: PoolerSpec, weights: Mapping[str, Floats], head_dtype: str) -> None:
        self._spec = spec
        self._head_dtype = head_dtype
        self._weights = weights

    @staticmethod
    def load(repository: Path, manifest: Manifest) -> "Heads":
        spec, path = manifest.pooler, layout.pooler_path(repository, manifest.name)
        has_layers = spec.projector or (spec.head and spec.head.layer)
        # A head of the model's type is as wide as the arithmetic of the network before it.
        dtype = "fp32"
        if spec.head and spec.head.dtype == "model":
            dtype = manifest.quantization[manifest.main_graph].floats
        try:
            return Heads(spec, load_file(path) if has_layers else {}, dtype)
        except (OSError, SafetensorError) as error:
            raise TriptychError(f"cannot load {path}; export the model again ({error})") from error

    def __call__(self, rows: Floats, finish: Finish) -> Floats:
        """`rows` are pooled hidden states, or the logits of a head that is inside the encoder."""
        if not finish.classify:
            for layer in self._spec.projector:
                rows = self._apply(layer, rows)
            rows = (
                rows[:, : finish.dimensions] if finish.columns is None else rows[:, finish.columns]
            )
            return unit_length(rows) if finish.activate else rows
        head = self._spec.head
        assert head
        for layer in head.layers:
            rows = self._apply(layer, rows, self._head_dtype)
        if finish.columns is not None:
            rows = rows[:, finish.columns]
        return ACTIVATIONS[head.activation if finish.activate else "identity"](
            rows - np.float32(head.logit_bias)
        )

    def _apply(self, layer: Dense, x: Floats, dtype: str = "fp32") -> Floats:
        def rounded(values: Floats) -> Floats:
            return values.astype(_ROUNDINGS[dtype], copy=False).astype(np.float32, copy=False)

        weight = self._weights[f"{layer.name}.weight"]
        bias = self._weights.get(f"{layer.name}.bias", np.float32(0))
        out = ACTIVATIONS[layer.activation](rounded(rounded(x) @ rounded(weight).T + bias))
        if not layer.residual:
            return out
        shortcut = self._weights.get(f"{layer.name}.residual")
        return out + (x if shortcut is None else x @ shortcut.T)
