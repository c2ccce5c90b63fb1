"""An encoder on a device: transformers' own model, or a TensorRT engine."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from triptych_backend.arrays import Floats
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.tensorrt_engine import Engine
from triptych_backend.runtime.protocol import TokenBatch
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import Manifest
from triptych_contract.step_shapes import EncoderShapes
from triptych_models.any_encoder import AUTO_CLASSES, AnyEncoder
from triptych_models.saved import PRECISIONS

# What launching a network op by op costs, in tokens.
_CELLS_PER_RUN = {"cpu": 32, "cuda": 1024}


def _to_host(tensors: dict[str, Tensor], device: Device) -> dict[str, Floats]:
    copies = {name: device.download(tensor) for name, tensor in tensors.items()}
    device.mark()()
    return {name: tensor.float().numpy() for name, tensor in copies.items()}


class TorchEncoder:
    lanes = 1

    def __init__(self, folder: Path, manifest: Manifest, device: Device) -> None:
        import transformers

        spec, head = manifest.encoder, manifest.pooler.head
        assert spec
        transformers.utils.logging.disable_progress_bar()
        try:
            has_head = bool(AUTO_CLASSES[spec.auto_class])
            model = getattr(transformers, spec.auto_class).from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=spec.remote_code
            )
        except Exception as error:  # transformers has no one base class for its failures.
            raise TriptychError(
                f"cannot load {folder}; export the model again ({error})"
            ) from error
        self._module = AnyEncoder(model, spec.inputs, has_head, spec.encoder_only)
        self._dtype = PRECISIONS[manifest.precisions["encoder"]].products
        if self._dtype != torch.float32:
            self._module.round_products(self._dtype, head is not None and head.dtype == "model")
        self._module.to(device.where)
        self._device = device
        self.cells_per_run = _CELLS_PER_RUN[device.where.type]

    def __call__(
        self, batch: TokenBatch, outputs: Collection[str], alone: bool = True
    ) -> dict[str, Floats]:
        device, half = self._device, self._dtype != torch.float32
        rounding = torch.autocast(device.where.type, self._dtype if half else None, enabled=half)
        with device.active(), rounding:
            found = self._module(*(device.upload(batch[name]) for name in self._module.inputs))
            named = dict(zip(self._module.outputs, found, strict=True))
            return _to_host({name: named[name] for name in outputs}, device)


class TensorRtEncoder:
    lanes = 1

    def __init__(self, engine: Engine, shapes: EncoderShapes, device: Device) -> None:
        self._engine = engine
        self._shapes = shapes
        self._device = device
        self.cells_per_run = _CELLS_PER_RUN[device.where.type]
        cells = max(lines * columns for lines, columns in shapes.largest)
        # Only `lines` and `columns` vary, and they come first.
        self._tails = {n: tuple(d for d in port.shape if d > 0) for n, port in engine.ports.items()}
        self._buffers = {
            name: torch.zeros(cells, *self._tails[name], dtype=port.dtype, device=device.where)
            for name, port in engine.ports.items()
        }

    def __call__(
        self, batch: TokenBatch, outputs: Collection[str], alone: bool = True
    ) -> dict[str, Floats]:
        lines, columns = batch["input_ids"].shape
        profile = self._shapes.profile_for(columns)
        most = self._shapes.largest[profile][0]
        parts = [
            self._run(profile, {n: ids[first : first + most] for n, ids in batch.items()}, outputs)
            for first in range(0, lines, most)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in outputs}

    def _run(self, profile: int, batch: TokenBatch, outputs: Collection[str]) -> dict[str, Floats]:
        io = {}
        for name, port in self._engine.ports.items():
            grid = batch["input_ids"].shape[: port.shape.count(-1)]
            io[name] = self._buffers[name][: int(np.prod(grid))].view(*grid, *self._tails[name])
        with self._device.active():
            for name, ids in batch.items():
                self._device.upload(ids, io[name])
            self._engine.bind(profile, io, keep=False)()
            return _to_host({name: io[name] for name in outputs}, self._device)
