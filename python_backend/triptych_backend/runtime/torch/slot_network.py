"""T5's decoder, on a cache of slots. A slot begins with the keys and values of its source."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.slot_cache import SlotCache
from triptych_backend.runtime.device.slot_step import Forward, Grid
from triptych_backend.runtime.device.source import decoder_inputs
from triptych_contract.step_shapes import StepShape
from triptych_models import saved
from triptych_models.layers import ops


@dataclass
class _CurrentStep:
    """What attention needs beside its input. `past` is the part of `cache` that it reads."""

    grid: Grid
    cache: Tensor
    past: Tensor
    causal_mask: Tensor


class _OnSlots(nn.Module):
    def __init__(
        self, op: ops.CausalAttention | ops.CrossAttention, current: Callable[[], _CurrentStep]
    ) -> None:
        super().__init__()
        self._halves = slice(2 * op.layer, 2 * op.layer + 2)
        self._heads, self._scale = op.heads, op.scale
        self._current = current

    def attend(self, q: Tensor, mask: Tensor) -> Tensor:
        k, v = self._current().past[self._halves].unbind()
        q = q.unflatten(-1, (self._heads, -1)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=self._scale)
        return mixed.transpose(1, 2).flatten(2)


class _SelfAttention(_OnSlots):
    def forward(self, qkv: Tensor, bias: Tensor) -> Tensor:
        step = self._current()
        parts = qkv.unflatten(-1, (3, -1))
        keys_and_values = parts[:, :, 1:].unflatten(-1, (self._heads, -1))
        step.cache[self._halves, step.grid.cache_indices, :, step.grid.cache_positions] = (
            keys_and_values
        )
        return self.attend(parts[:, :, 0], bias.to(qkv.dtype) + step.causal_mask)


class _CrossAttention(_OnSlots):
    def forward(self, q: Tensor, mask: Tensor, source: None) -> Tensor:
        finite_mask = mask.clamp(min=torch.finfo(q.dtype).min)  # An idle slot has no source.
        return self.attend(q, finite_mask.to(q.dtype))


class TorchSlotNetwork:
    _current: _CurrentStep

    def __init__(self, path: Path, device: Device) -> None:
        self._module, types = saved.load(path, device.where)
        self.weight_bytes = saved.weight_bytes(self._module)
        self.embeds_dtype, self.cache_dtype = types.stream, types.products
        for name, leaf in list(self._module.named_modules()):
            if isinstance(leaf, ops.CausalAttention):
                self._module.set_submodule(name, _SelfAttention(leaf, lambda: self._current))
            elif isinstance(leaf, ops.CrossAttention):
                self._module.set_submodule(name, _CrossAttention(leaf, lambda: self._current))

    def prepare(self, shape: StepShape, cache: SlotCache, first_index: int) -> Forward:
        assert cache.source_lengths is not None
        batch = slice(first_index, first_index + shape.batch_size)
        past = cache.tensors[:, batch, :, : shape.past]
        source_lengths = cache.source_lengths[batch]
        past_positions = torch.arange(shape.past, device=cache.tensors.device)

        def forward(grid: Grid) -> tuple[Tensor, Tensor]:
            # Every token sees position 0, so no softmax is left with nothing but minus infinity.
            unseen = past_positions > grid.positions[:, None, :, None]
            mask = past.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
            self._current = _CurrentStep(grid, cache.tensors, past, mask)
            placing = decoder_inputs(
                grid.positions, past_positions[None], source_lengths, shape.past
            )
            hidden, logits = self._module(
                grid.embeds, logit_rows=grid.logit_rows, source=None, **placing
            )
            return hidden, logits

        return forward
