"""A network that runs on a grid of any size that `grid_shapes` allows, op by op and uncaptured."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.tensorrt_engine import Engine
from triptych_contract.grid_shapes import profile_for
from triptych_models import saved


class DeviceGridGraph:
    def __init__(self, device: Device) -> None:
        self._device = device

    def queue(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Does not wait for the device."""
        raise NotImplementedError

    def __call__(self, inputs: Tensors) -> list[Floats]:
        device = self._device
        with device.active():
            outputs = self.queue({name: device.upload(one) for name, one in inputs.items()})
            copies = list(map(device.download, outputs))
            device.mark()()
        return [one.float().numpy().copy() for one in copies]


class TorchGridGraph(DeviceGridGraph):
    def __init__(self, path: Path, device: Device) -> None:
        super().__init__(device)
        self._module, self._types = saved.load(path, device.where)

    def queue(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        stream = self._types.stream
        typed = {n: x.to(stream) if x.is_floating_point() else x for n, x in inputs.items()}
        outputs = self._module(**typed)
        return outputs if isinstance(outputs, tuple) else [outputs]


class TensorRtGridGraph(DeviceGridGraph):
    def __init__(self, engine: Engine, outputs: Sequence[str], device: Device) -> None:
        super().__init__(device)
        self._engine = engine
        self._outputs = outputs

    def queue(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        ports, (name, first) = self._engine.ports, next(iter(inputs.items()))
        grid = first.shape[: ports[name].shape.count(-1)]
        io = {name: one.to(ports[name].dtype) for name, one in inputs.items()}
        for name in self._outputs:
            shape = [
                grid[axis] if size < 0 else size for axis, size in enumerate(ports[name].shape)
            ]
            io[name] = torch.empty(shape, dtype=ports[name].dtype, device=self._device.where)
        self._engine.bind(profile_for(grid[1] if grid[1:] else 1), io, keep=False)()
        return [io[name] for name in self._outputs]
