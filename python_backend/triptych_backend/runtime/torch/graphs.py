"""The networks that have no cache."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from triptych_backend.runtime.device.grid_graph import DeviceGridGraph
from triptych_backend.runtime.device.hardware import Device
from triptych_models import saved


class TorchImageNetwork:
    def __init__(self, path: Path, device: Device) -> None:
        self._module, self._types = saved.load(path, device.where)

    def prepare(self, images: int) -> Callable[[Tensor], Tensor]:
        return lambda batch: self._module(batch.to(self._types.products))


class TorchGridGraph(DeviceGridGraph):
    def __init__(self, path: Path, device: Device) -> None:
        super().__init__(device)
        self._module, self._types = saved.load(path, device.where)

    def queue(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        stream = self._types.stream
        typed = {n: x.to(stream) if x.is_floating_point() else x for n, x in inputs.items()}
        outputs = self._module(**typed)
        return outputs if isinstance(outputs, tuple) else [outputs]
