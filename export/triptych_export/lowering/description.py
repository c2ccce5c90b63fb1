"""What to write: a network with its tensors' names and shapes, and a precision."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy.typing as npt
from torch import nn

from triptych_contract.quantization import QuantSpec
from triptych_export.lowering.writer import Shape
from triptych_export.quantization.calibration import ChannelSizes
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
    """A `QuantSpec`, with the calibration that it takes to write a graph so.

    With no `sizes`, channels are not balanced: where activations are not rounded, that does more
    harm than good.
    """

    spec: QuantSpec
    sizes: ChannelSizes = field(default_factory=dict)

    @staticmethod
    def of_floats(floats: str) -> "Precision":
        return Precision(QuantSpec(floats=floats))

    @staticmethod
    def int8_weights(keep_floats: tuple[str, ...] = ()) -> "Precision":
        """For TensorRT, which rounds weights alone."""
        return Precision(QuantSpec(floats="fp16", bits=8, keep_floats=keep_floats))
