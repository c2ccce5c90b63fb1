"""The `tensorrt` runtime's networks: engines, fed from buffers that are allocated once."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from triptych_backend.runtime.device.grid_graph import DeviceGridGraph
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.slot_cache import SlotCache
from triptych_backend.runtime.device.slot_step import Forward, Grid
from triptych_backend.runtime.device.source import decoder_inputs
from triptych_backend.runtime.grids import MASKED
from triptych_backend.runtime.tensorrt.engine import LoadedEngine
from triptych_contract.grid_shapes import profile_for
from triptych_contract.layout import MAX_BATCH_IMAGES
from triptych_contract.step_shapes import StepKind, StepShape, StepShapes


class TensorRtLanguageNetwork:
    """The engine reads the cache where it lies, and gives only the new tokens' keys and values.

    One scatter then writes those in place, for all layers. TensorRT's own operator for that is
    missing from the older releases that this builder serves.
    """

    weight_bytes = 0

    def __init__(self, engine: LoadedEngine, shapes: StepShapes, device: Device) -> None:
        self._engine = engine
        self.embeds_dtype = engine.ports["embeds"].dtype
        self.cache_dtype = engine.ports["new_cache"].dtype
        largest = [self._buffer_shapes(most) for _, _, most in shapes.profiles()]
        self._buffers = {
            name: torch.zeros(
                max(math.prod(one[name]) for one in largest),
                dtype=engine.ports[name].dtype,
                device=device.where,
            )
            for name in largest[0]
        }
        _, _, _, heads, size = engine.ports["new_cache"].shape
        self._no_past = torch.zeros(
            shapes.max_prompts, heads, 1, size, dtype=self.cache_dtype, device=device.where
        )

    def prepare(self, shape: StepShape, cache: SlotCache, first_index: int) -> Forward:
        tensors, source_lengths = cache.tensors, cache.source_lengths
        io = {
            name: self._buffers[name][: math.prod(size)].view(size)
            for name, size in self._buffer_shapes(shape).items()
        }
        for index, tensor in enumerate(tensors):
            source = self._no_past if shape.kind is StepKind.PROMPTS else tensor[first_index:]
            io[f"cache.{index}"] = source[: shape.batch_size]
        run = self._engine.bind(int(shape.kind), io, keep=shape.kind is not StepKind.CHUNK)
        past_positions = torch.arange(shape.past, device=tensors.device)
        causal = torch.full((shape.seq_len, shape.seq_len), MASKED, device=tensors.device).triu(1)

        def forward(grid: Grid) -> tuple[Tensor, Tensor]:
            io["embeds"].copy_(grid.embeds)
            placing = {"positions": grid.positions}
            if source_lengths is not None:
                others = torch.cat(
                    [past_positions.expand(shape.batch_size, -1), grid.positions], dim=1
                )
                lengths = source_lengths[first_index : first_index + shape.batch_size]
                placing = decoder_inputs(grid.positions, others, lengths, shape.past)
            for name, values in placing.items():
                io[name].copy_(values)
            io["logit_rows"].copy_(grid.logit_rows)
            torch.mul(past_positions >= grid.positions[:, :1], MASKED, out=io["past_mask"])
            io["new_mask"].copy_(causal)
            run()
            tensors[:, grid.cache_indices, :, grid.cache_positions] = io["new_cache"]
            return io["hidden"], io["logits"]

        return forward

    def _buffer_shapes(self, shape: StepShape) -> dict[str, tuple[int, ...]]:
        ports = self._engine.ports
        grid = shape.batch_size, shape.seq_len
        others = shape.past + shape.seq_len
        shapes = {
            "distances": (*grid, others),
            "own_mask": (shape.batch_size, 1, shape.seq_len, others),
            "source_mask": (shape.batch_size, 1, shape.seq_len, shape.past),
            "embeds": (*grid, ports["embeds"].shape[-1]),
            "positions": grid,
            "logit_rows": (shape.logits,),
            "past_mask": (shape.batch_size, shape.past),
            "new_mask": (shape.seq_len, shape.seq_len),
            "hidden": (*grid, ports["hidden"].shape[-1]),
            "logits": (shape.logits, ports["logits"].shape[-1]),
            "new_cache": (*grid, *ports["new_cache"].shape[2:]),
        }
        return {name: size for name, size in shapes.items() if name in ports}


class TensorRtImageNetwork:
    def __init__(self, engine: LoadedEngine, names: tuple[str, str], device: Device) -> None:
        """`names` are those of the input and the output."""
        self._engine = engine
        self._buffers = {
            name: torch.zeros(MAX_BATCH_IMAGES, *engine.ports[name].shape[1:], device=device.where)
            for name in names
        }

    def prepare(self, images: int) -> Callable[[Tensor], Tensor]:
        io = {name: buffer[:images] for name, buffer in self._buffers.items()}
        source, result = io.values()
        run = self._engine.bind(0, io, keep=True)

        def forward(batch: Tensor) -> Tensor:
            source.copy_(batch)
            run()
            return result

        return forward


class TensorRtGridGraph(DeviceGridGraph):
    def __init__(self, engine: LoadedEngine, outputs: Sequence[str], device: Device) -> None:
        super().__init__(device)
        self._engine = engine
        self._outputs = outputs

    def queue(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        ports = self._engine.ports
        name, first = next(iter(inputs.items()))
        grid = first.shape[: ports[name].shape.count(-1)]
        io = {name: one.to(ports[name].dtype) for name, one in inputs.items()}
        for name in self._outputs:
            shape = [
                grid[axis] if size < 0 else size for axis, size in enumerate(ports[name].shape)
            ]
            io[name] = torch.empty(shape, dtype=ports[name].dtype, device=self._device.where)
        self._engine.bind(profile_for(grid[1] if grid[1:] else 1), io, keep=False)()
        return [io[name] for name in self._outputs]
