"""The `torch` runtime's networks: the modules of `triptych_models`, with a cache put in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from triptych_backend.runtime.device.cache import DeviceCache
from triptych_backend.runtime.device.experts import BlockedExperts
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.source import decoder_inputs
from triptych_backend.runtime.device.step import Forward, Grid
from triptych_contract.step_shapes import Kind, StepShape
from triptych_models import ops, saved
from triptych_models.experts import Experts


@dataclass
class _CurrentStep:
    """What attention needs beside its input. `past` is the part of `cache` that it reads."""

    grid: Grid
    cache: Tensor
    past: Tensor | None
    mask: Tensor | None


class _CachedAttention(nn.Module):
    def __init__(
        self, op: ops.CausalAttention | ops.CrossAttention, current: Callable[[], _CurrentStep]
    ) -> None:
        super().__init__()
        self._halves = slice(2 * op.layer, 2 * op.layer + 2)
        self._heads, self._kv_heads, self._size = op.heads, op.kv_heads, op.head_size
        self._scale = op.scale
        self._current = current

    def forward(self, qkv: Tensor, bias: Tensor | None = None) -> Tensor:
        step, heads = self._current(), qkv.unflatten(-1, (-1, self._size))
        q, pair = heads[:, :, : self._heads], heads[:, :, self._heads :].unflatten(2, (2, -1))
        step.cache[self._halves, step.grid.cache_lines, :, step.grid.cache_rows] = pair
        q, group = q.transpose(1, 2), self._heads // self._kv_heads
        attend = partial(functional.scaled_dot_product_attention, scale=self._scale)
        if step.past is None or step.mask is None:
            k, v = pair.permute(2, 0, 3, 1, 4).unbind()
            mixed = attend(q, k, v, is_causal=True, enable_gqa=group > 1)
        else:
            mask = step.mask if bias is None else bias.to(q.dtype) + step.mask
            # Heads that share their keys become further rows of one head, so nothing is copied.
            rows = q.reshape(len(q), self._kv_heads, -1, self._size)
            mask = mask.repeat(1, 1, group, 1) if group > 1 else mask
            k, v = step.past[self._halves].unbind()
            mixed = attend(rows, k, v, mask).reshape(q.shape)
        return mixed.transpose(1, 2).flatten(2)


class _CachedCrossAttention(_CachedAttention):
    def forward(self, q: Tensor, mask: Tensor, source: None) -> Tensor:  # type: ignore[override]
        past = self._current().past
        assert past is not None
        k, v = past[self._halves].unbind()
        q = q.unflatten(-1, (-1, self._size)).transpose(1, 2)
        mask = mask.clamp(min=torch.finfo(q.dtype).min).to(q.dtype)  # An idle line has no source.
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=self._scale)
        return mixed.transpose(1, 2).flatten(2)


class TorchLanguageNetwork:
    _current: _CurrentStep

    def __init__(self, path: Path, device: Device, share: saved.Share | None = None) -> None:
        self._module, types = saved.load(path, device.where, share)
        storages = (one.untyped_storage() for one in self._module.parameters())
        self.weight_bytes = sum({one.data_ptr(): one.nbytes() for one in storages}.values())
        self.embeds_dtype, self.cache_dtype = types.stream, types.products
        for name, leaf in list(self._module.named_modules()):
            if isinstance(leaf, ops.CausalAttention):
                self._module.set_submodule(name, _CachedAttention(leaf, lambda: self._current))
            elif isinstance(leaf, ops.CrossAttention):
                self._module.set_submodule(name, _CachedCrossAttention(leaf, lambda: self._current))
            elif isinstance(leaf, Experts) and device.works_apart:
                self._module.set_submodule(name, BlockedExperts(leaf))

    def prepare(self, shape: StepShape, cache: DeviceCache, first_line: int) -> Forward:
        lines, past = slice(first_line, first_line + shape.lines), None
        if shape.kind is not Kind.PROMPTS:
            past = cache.tensors[:, lines, :, : shape.past]
        rows = torch.arange(shape.past, device=cache.tensors.device)

        def forward(grid: Grid) -> tuple[Tensor, Tensor]:
            mask = None
            if past is not None:
                # Every cell sees row 0, so no softmax is left with nothing but minus infinity.
                unseen = rows > grid.positions[:, None, :, None]
                mask = past.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
            self._current = _CurrentStep(grid, cache.tensors, past, mask)
            placing: dict[str, Tensor | None] = {"positions": grid.positions}
            if (lengths := cache.source_lengths) is not None:
                found = decoder_inputs(grid.positions, rows[None], lengths[lines], shape.past)
                placing = {**found, "source": None}
            hidden, logits = self._module(grid.embeds, logit_rows=grid.logit_rows, **placing)
            return hidden, logits

        return forward


class TorchImageNetwork:
    def __init__(self, path: Path, device: Device) -> None:
        self._module, self._types = saved.load(path, device.where)

    def prepare(self, images: int) -> Callable[[Tensor], Tensor]:
        return lambda batch: self._module(batch.to(self._types.products))
