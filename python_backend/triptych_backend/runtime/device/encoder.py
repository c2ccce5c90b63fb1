"""An encoder on a device. A small batch is padded to a shape that has a CUDA graph."""

from collections.abc import Callable, Collection

import numpy as np
from torch import Tensor

from triptych_backend.arrays import Floats
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.protocol import TokenBatch
from triptych_contract.manifest import EncoderSpec
from triptych_contract.step_shapes import bucket

# What launching a network op by op costs, in tokens.
_RUN_COST_TOKENS = {"cpu": 32, "cuda": 1024}
# A larger batch keeps a GPU busy while the host launches its kernels.
_MOST_CAPTURED_TOKENS = 4096
_LEAST_LENGTH = 16

# The buffers that an encoder's run reads, and the run, which gives its outputs by name.
Prepared = tuple[dict[str, Tensor], Callable[[], dict[str, Tensor]]]


class DeviceEncoder:
    lanes = 1

    def __init__(
        self, spec: EncoderSpec, max_batch_size: int, context: int, device: Device
    ) -> None:
        self._spec = spec
        self._max_batch_size = max_batch_size
        self._context = context
        self._device = device
        self._captured: dict[tuple[int, int], Prepared] = {}
        self.run_cost_tokens = _RUN_COST_TOKENS[device.where.type]

    def prepare(self, batch_size: int, length: int, keep: bool) -> Prepared:
        """Without `keep`, the result is used once."""
        raise NotImplementedError

    def max_batch_size_for(self, length: int) -> int:
        return self._max_batch_size

    def __call__(
        self, batch: TokenBatch, outputs: Collection[str], alone: bool = True
    ) -> dict[str, Floats]:
        batch_size, length = batch["input_ids"].shape
        most = self.max_batch_size_for(length)
        parts = [
            self._run({name: ids[first : first + most] for name, ids in batch.items()}, outputs)
            for first in range(0, batch_size, most)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in outputs}

    def _run(self, batch: TokenBatch, outputs: Collection[str]) -> dict[str, Floats]:
        device = self._device
        batch_size, length = batch["input_ids"].shape
        shape = self._captured_shape(batch_size, length)
        with device.active():
            if shape is None:
                buffers, run = self.prepare(batch_size, length, keep=False)
            else:
                batch = self._padded(batch, shape)
                buffers, run = self._captured.get(shape) or self.prepare(*shape, keep=True)
            for name, buffer in buffers.items():
                device.upload(batch[name], buffer)
            if shape is not None and shape not in self._captured:
                run = device.capture_if_possible(run, "The encoder")
                self._captured[shape] = buffers, run
            results = run()
            copies = {name: device.download(results[name][:batch_size]) for name in outputs}
            device.mark()()
        arrays = {name: tensor.float().numpy() for name, tensor in copies.items()}
        if shape is None:
            return arrays
        return {name: one[:, :length] if one.ndim == 3 else one for name, one in arrays.items()}

    def _captured_shape(self, batch_size: int, length: int) -> tuple[int, int] | None:
        """None where there is no graph: for a large batch, or a model that padding would change."""
        spec = self._spec
        if not (self._device.captures and spec.batches and spec.pads and spec.has_states):
            return None
        length = bucket(length, self._context, _LEAST_LENGTH)
        shape = bucket(batch_size, self.max_batch_size_for(length)), length
        fits = batch_size <= shape[0] and shape[0] * shape[1] <= _MOST_CAPTURED_TOKENS
        return shape if fits else None

    def _padded(self, batch: TokenBatch, shape: tuple[int, int]) -> TokenBatch:
        """Further items repeat the last, since an item of padding alone may have no answer."""
        padded = {}
        for name, ids in batch.items():
            filler = self._spec.pad_id if name == "input_ids" else 0
            wide = np.pad(ids, ((0, 0), (0, shape[1] - ids.shape[1])), constant_values=filler)
            padded[name] = np.pad(wide, ((0, shape[0] - len(ids)), (0, 0)), mode="edge")
        return padded
