"""Holding the kernels to plain torch on this device, at the model's own sizes and types.

A driver or a compiler may also get a kernel wrong without any error.
"""

from collections.abc import Iterator
from copy import copy
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from triptych_backend.runtime.attention.backend import PagedCache
from triptych_backend.runtime.attention.kernels import KernelAttention
from triptych_backend.runtime.attention.plain import PlainAttention
from triptych_backend.runtime.attention.tiles import TILE_FIELDS, fill_tiles, tile_shapes
from triptych_backend.runtime.batch import ForwardBatch
from triptych_backend.runtime.cache_ops import blocks_for
from triptych_backend.runtime.device import sampling as plain_sampling
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.protocol import Export
from triptych_backend.runtime.torch.kernels.experts import GroupedExperts
from triptych_backend.runtime.torch.kernels.gating import silu_gate
from triptych_backend.runtime.torch.kernels.norms import AddNorm
from triptych_backend.runtime.torch.kernels.sampling import race
from triptych_backend.runtime.torch.plain_steps import PagedModel
from triptych_contract.errors import InternalError
from triptych_models.layers import ops
from triptych_models.layers.experts import Experts
from triptych_models.layers.rotary import Angles, Rotate

# Each sequence's cached and new tokens: one that decodes alone, and a mixed step.
_STEPS = ([(150, 1)], [(70, 1), (5, 2), (20, 70)])
# A model's own window would be longer than those sequences, and so go unchecked.
_SHORT_WINDOW = 48
_MOST_ERROR = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.03}


def check_kernels(model: PagedModel, export: Export) -> None:
    dtype = model.network.types.products
    for name, ours, theirs in _results(model, export.manifest.language.width):
        error = float((ours.float() - theirs.float()).norm() / theirs.float().norm())
        if not error <= _MOST_ERROR[dtype]:
            raise InternalError(f"{name} is {error:.2g} off plain torch's result")


def batch_of(lengths: list[tuple[int, int]]) -> ForwardBatch:
    """Sequences with so many cached and new tokens, in blocks that are out of order."""
    width = max(blocks_for(cached + new) for cached, new in lengths)
    blocks = np.random.default_rng(0).permutation(len(lengths) * width)
    positions = np.concatenate([np.arange(cached, cached + new) for cached, new in lengths])
    nothing = np.zeros(len(lengths), np.int32)
    return ForwardBatch(
        token_ids=np.zeros(len(positions), np.int32),
        positions=positions.astype(np.int32),
        query_starts=np.cumsum([0, *(new for _, new in lengths)], dtype=np.int32),
        seq_indices=np.arange(len(lengths), dtype=np.int32),
        block_tables=blocks.reshape(-1, width).astype(np.int32),
        num_logits=nothing,
        num_hidden=nothing,
    )


def kernel_attention(
    batch: ForwardBatch, op: ops.CausalAttention, cache: PagedCache, device: Device
) -> KernelAttention:
    """For a bucket of just this batch's size."""
    num_tokens = len(batch.token_ids)
    shapes = tile_shapes(num_tokens, len(batch.seq_indices), op.heads, op.kv_heads)
    tiles = [np.zeros((shape.count, TILE_FIELDS), np.int32) for shape in shapes]
    fill_tiles(batch, shapes, tiles)
    return KernelAttention(
        cache=cache.tensors,
        positions=device.upload(batch.positions),
        cache_slots=device.upload(batch.cache_slots()),
        block_tables=device.upload(batch.block_tables),
        tiles=list(zip(shapes, map(device.upload, tiles), strict=True)),
        out=cache.tensors.new_zeros(num_tokens, op.heads * op.head_size),
    )


def _results(model: PagedModel, width: int) -> Iterator[tuple[str, Tensor, Tensor]]:
    network, device = model.network, model.device
    types = network.types
    # On the host, so that neither the device's generator nor the global one is touched.
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int, dtype: torch.dtype = types.products) -> Tensor:
        return torch.randn(shape, generator=generator).to(device.where, dtype)

    first_of: dict[type, Any] = {
        type(module): module for module in reversed(list(network.body.modules()))
    }
    norm = first_of.get(ops.QueryKeyNorm)
    windows = dict.fromkeys(_SHORT_WINDOW if op.window else None for op in network.layers)
    op = copy(network.layers[0])
    for window, lengths in product(windows, _STEPS):
        op.window = window
        batch = batch_of(lengths)
        cache = PagedCache([op], batch.block_tables.size, types.products, device)
        cache.tensors.copy_(noise(*cache.tensors.shape))
        qkv = noise(len(batch.token_ids), (op.heads + 2 * op.kv_heads) * op.head_size)
        rotation, rotated = None, qkv
        if Rotate in first_of:
            rotation = first_of[Angles](device.upload(batch.positions))
            rotated = first_of[Rotate](norm(qkv) if norm else qkv, rotation)
        ours = kernel_attention(batch, op, cache, device).attend(op, qkv.clone(), rotation, norm)
        yield "attention", ours, PlainAttention(batch, cache, device).attend(op, rotated)

    x = noise(3, width, dtype=types.stream)
    change = noise(3, width)
    for module in first_of.values():
        if isinstance(module, ops.Norm):
            yield "the norm", AddNorm(module, types.products)(x, change)[1], module(x + change)
        elif isinstance(module, Experts):
            yield "the experts' sum", GroupedExperts(module)(x), module(x)
    both = noise(3, 2 * width)
    yield "the gate", silu_gate(both), nn.functional.silu(both[:, :width]) * both[:, width:]
    weights = noise(4, model.table.shape[0], dtype=torch.float32).exp()
    keys = device.upload(np.array([[1], [-5], [2**62], [77]]))
    same = race(weights, keys) == plain_sampling.race(weights, keys)
    yield "the share of equal draws", same, torch.ones_like(same)
