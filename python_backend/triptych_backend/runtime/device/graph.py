"""A stage's graphs of one input and one output, run in a row without leaving the device."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from triptych_backend.arrays import Floats
from triptych_backend.runtime.device.hardware import Device
from triptych_contract.layout import MAX_BATCH_IMAGES
from triptych_contract.step_shapes import bucket, buckets


class ImageNetwork(Protocol):
    def prepare(self, images: int) -> Callable[[Tensor], Tensor]:
        """The network, for batches of exactly this size."""


class DeviceGraph:
    def __init__(
        self,
        networks: Sequence[ImageNetwork],
        item_shape: Sequence[int],
        device: Device,
        most: int = MAX_BATCH_IMAGES,
    ) -> None:
        self._device = device
        self._input = torch.zeros(most, *item_shape, device=device.where)
        self._runs = {
            images: device.capture_if_possible(self._chain(networks, images), "A vision stage")
            for images in reversed(buckets(most))
        }

    def __call__(self, batch: Floats) -> Floats:
        # Padding a batch costs less than launching it op by op, and items never mix.
        device, images = self._device, len(batch)
        with device.active():
            device.upload(batch, self._input[:images])
            output = device.download(self._runs[bucket(images, len(self._input))]()[:images])
            device.mark()()
        return output.numpy().copy()

    def _chain(self, networks: Sequence[ImageNetwork], images: int) -> Callable[[], Tensor]:
        first, steps = self._input[:images], [network.prepare(images) for network in networks]

        def work() -> Tensor:
            x = first
            for step in steps:
                x = step(x)
            return x.float()

        return work
