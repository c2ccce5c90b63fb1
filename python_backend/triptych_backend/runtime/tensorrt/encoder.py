"""An encoder as a TensorRT engine."""

import math

import torch
from torch import Tensor

from triptych_backend.runtime.device.encoder import DeviceEncoder, Prepared
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.tensorrt.engine import LoadedEngine
from triptych_contract.manifest import EncoderSpec
from triptych_contract.step_shapes import EncoderShapes


class TensorRtEncoder(DeviceEncoder):
    def __init__(
        self, engine: LoadedEngine, spec: EncoderSpec, shapes: EncoderShapes, device: Device
    ) -> None:
        super().__init__(spec, shapes.largest[0][0], shapes.context, device)
        self._engine = engine
        self._shapes = shapes
        num_padded = max(batch_size * length for batch_size, length in shapes.largest)
        # Only the batch size and the length vary, and they come first.
        self._tails = {n: tuple(d for d in port.shape if d > 0) for n, port in engine.ports.items()}
        self._buffers = {
            name: torch.zeros(num_padded, *self._tails[name], dtype=port.dtype, device=device.where)
            for name, port in engine.ports.items()
        }

    def max_batch_size_for(self, length: int) -> int:
        return self._shapes.largest[self._shapes.profile_for(length)][0]

    def prepare(self, batch_size: int, length: int, keep: bool) -> Prepared:
        io = {}
        for name, port in self._engine.ports.items():
            grid = (batch_size, length)[: port.shape.count(-1)]
            io[name] = self._buffers[name][: math.prod(grid)].view(*grid, *self._tails[name])
        inputs = {name: tensor for name, tensor in io.items() if name in self._spec.inputs}
        outputs = {name: tensor for name, tensor in io.items() if name not in inputs}
        execute = self._engine.bind(self._shapes.profile_for(length), io, keep)

        def run() -> dict[str, Tensor]:
            execute()
            return outputs

        return inputs, run
