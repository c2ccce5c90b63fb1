"""What to write: a network with its tensors' names and shapes, and a precision."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy.typing as npt
from torch import nn

from triptych_export.lowering.writer import Shape
from triptych_export.quantization.int8 import Int8
from triptych_export.weights import Network

Inputs = dict[str, tuple[npt.DTypeLike, Shape]]


@dataclass(frozen=True)
class GraphSpec:
    """`inputs` are named as in the module's `forward`; `outputs` are fp32, and in its order.

    An argument that `inputs` lacks is one that the lowering finds in the cache.
    """

    name: str
    network: Network[nn.Module]
    inputs: Mapping[str, tuple[npt.DTypeLike, Shape]]
    outputs: Mapping[str, Shape]


@dataclass(frozen=True)
class Precision:
    """`floats` is fp32, fp16 or bf16: the type of the matrix products that are not int8."""

    floats: str = "fp32"
    int8: Int8 | None = None

    @property
    def label(self) -> str:
        return self.int8.label(self.floats) if self.int8 else self.floats
