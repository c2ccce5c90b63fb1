"""A network that runs on a grid of any size that `grid_shapes` allows, op by op and uncaptured."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.runtime.device.hardware import Device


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
