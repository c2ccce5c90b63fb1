"""Doubles of the kernels, which read and write the same buffers far sooner than the interpreter.

They are for the tests that run many steps. The kernels themselves have tests of their own.
"""

import torch

from support.graph_capture import launch
from triptych_backend.runtime.attention.kernels import KernelAttention
from triptych_backend.runtime.attention.tiles import TILE_FIELDS
from triptych_backend.runtime.cache_ops import BLOCK_SIZE
from triptych_backend.runtime.torch.kernels import gating
from triptych_backend.runtime.torch.kernels.norms import AddNorm
from triptych_models.layers.ops import causal_mask
from triptych_models.layers.rotary import Rotate


def _attend(self, op, qkv, rotation=None, norm=None):
    if norm:
        qkv = norm(qkv)
    if rotation:
        qkv = Rotate(op.heads + op.kv_heads, op.head_size)(qkv, rotation)

    def kernel():
        q, k, v = qkv.unflatten(1, (-1, op.head_size)).split([op.heads, *[op.kv_heads] * 2], 1)
        keys, values = self.cache[op.layer]
        real = self.cache_slots >= 0
        keys[self.cache_slots[real]], values[self.cache_slots[real]] = k[real], v[real]
        tiles = torch.cat([one.view(-1, TILE_FIELDS) for _, one in self.tiles])
        for first, count, table in tiles[tiles[:, 1] > 0].tolist():
            own = slice(first, first + count)
            others = torch.arange(self.positions[first] + count)
            blocks = self.block_tables.flatten()[table + others // BLOCK_SIZE]
            slots = blocks * BLOCK_SIZE + others % BLOCK_SIZE
            heads = [one.transpose(0, 1) for one in (q[own], keys[slots], values[slots])]
            mask = causal_mask(self.positions[own, None], others, op.window, q.dtype)
            mixed = torch.nn.functional.scaled_dot_product_attention(
                *heads, mask, scale=op.scale, enable_gqa=True
            )
            self.out[own] = mixed.transpose(0, 1).flatten(1)

    launch(kernel)
    return self.out


def _add_and_norm(self, x, change):
    return x + change, self.norm(x + change).to(self._dtype)


def _silu_gate(both):
    gate, up = both.chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


def install(patch):
    patch.setattr(KernelAttention, "attend", _attend)
    patch.setattr(AddNorm, "forward", _add_and_norm)
    patch.setattr(gating, "silu_gate", _silu_gate)
