"""Paged attention in plain torch. It gathers each sequence's blocks, and then attends."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triptych_backend.runtime.attention.backend import PagedCache
from triptych_backend.runtime.batch import ForwardBatch
from triptych_backend.runtime.cache_ops import BLOCK_SIZE
from triptych_backend.runtime.device.hardware import Device
from triptych_models.layers.ops import CausalAttention, causal_mask

# Of the keys and values that are gathered at once, padding included. On a CPU they should stay in
# its own cache until they are read. On a GPU each further group costs launches.
_GROUP_BYTES = {"cpu": 4 * 2**20, "cuda": 512 * 2**20}


class _Group(NamedTuple):
    """Sequences with equally many new tokens.

    `tokens` [sequences, new] are places in the batch, and `blocks` [sequences * longest] in the
    cache. `mask` is [sequences, 1, new, longest * BLOCK_SIZE], and is added to the scores.
    """

    tokens: Tensor
    blocks: Tensor
    mask: Tensor


class PlainAttention:
    def __init__(self, batch: ForwardBatch, cache: PagedCache, device: Device) -> None:
        self._batch = batch
        self._cache = cache.tensors
        self._device = device
        slots = batch.cache_slots().astype(np.int64)
        self._new_slots = device.upload(slots)
        # The rest of a sequence's last block is gathered too, and may hold another request's NaN.
        following = slots[batch.query_starts[1:] - 1, None] + np.arange(1, BLOCK_SIZE)
        is_same_block = following % BLOCK_SIZE >= np.arange(1, BLOCK_SIZE)
        self._unwritten_slots = device.upload(following[is_same_block])
        most_tokens = _GROUP_BYTES[device.where.type] // cache.tensors[0, :, 0].nbytes
        self._members = list(_alike(batch, most_tokens))
        self._groups_by_window: dict[int | None, list[_Group]] = {}

    def attend(self, op: CausalAttention, qkv: Tensor) -> Tensor:
        heads = qkv.unflatten(1, (-1, op.head_size))
        cached = self._cache[op.layer]
        queries = heads[:, : op.heads]
        cached.index_fill_(1, self._unwritten_slots, 0)
        cached[:, self._new_slots] = heads[:, op.heads :].unflatten(1, (2, -1)).transpose(0, 1)
        cached_keys, cached_values = cached.view(2, -1, BLOCK_SIZE * op.kv_heads * op.head_size)
        mixed: Tensor = queries.new_empty(queries.shape)
        for tokens, blocks, mask in self._groups(op.window):
            shape = len(tokens), -1, op.kv_heads, op.head_size
            k = cached_keys.index_select(0, blocks).view(shape).transpose(1, 2)
            v = cached_values.index_select(0, blocks).view(shape).transpose(1, 2)
            q = queries[tokens].transpose(1, 2)
            # Heads that share their keys become further rows of one head, so no key is repeated.
            rows = q.reshape(len(tokens), op.kv_heads, -1, op.head_size)
            if op.heads > op.kv_heads and tokens.shape[1] > 1:
                mask = mask.repeat(1, 1, op.heads // op.kv_heads, 1)
            attended = functional.scaled_dot_product_attention(rows, k, v, mask, scale=op.scale)
            mixed[tokens] = attended.reshape(q.shape).transpose(1, 2)
        return mixed.flatten(1)

    def _groups(self, window: int | None) -> list[_Group]:
        """Layers with the same window share them."""
        if window not in self._groups_by_window:
            self._groups_by_window[window] = [self._group(one, window) for one in self._members]
        return self._groups_by_window[window]

    def _group(self, members: list[int], window: int | None) -> _Group:
        batch, device = self._batch, self._device
        first, end = batch.query_starts[members[0] : members[0] + 2]
        tokens = batch.query_starts[members][:, None] + np.arange(end - first)
        positions = batch.positions[tokens]
        last_blocks = positions[:, -1:] // BLOCK_SIZE
        first_blocks = np.zeros_like(last_blocks)
        if window:
            first_blocks = np.maximum(0, positions[:, :1] - window + 1) // BLOCK_SIZE
        num_blocks = int((last_blocks - first_blocks).max()) + 1
        # Padding repeats a sequence's own last block, so no block of another is read.
        indices = np.minimum(first_blocks + np.arange(num_blocks), last_blocks)
        blocks = batch.block_tables[np.array(members)[:, None], indices]
        # Both are counted from the first key that is gathered.
        query_positions = device.upload(positions - first_blocks * BLOCK_SIZE)[:, None, :, None]
        key_positions = torch.arange(num_blocks * BLOCK_SIZE, device=device.where)
        mask = causal_mask(query_positions, key_positions, window, self._cache.dtype)
        return _Group(tokens=device.upload(tokens), blocks=device.upload(blocks.ravel()), mask=mask)


def _alike(batch: ForwardBatch, most_tokens: int) -> Iterator[list[int]]:
    """The batch's sequences, in groups of equally many new tokens and of similar length."""
    counts = batch.query_lengths.tolist()
    lengths = (batch.positions[batch.query_starts[1:] - 1] + 1).tolist()
    members: list[int] = []
    for index in sorted(range(len(counts)), key=lambda one: (counts[one], lengths[one])):
        too_large = (len(members) + 1) * lengths[index] > most_tokens
        if members and (too_large or counts[index] != counts[members[0]]):
            yield members
            members = []
        members.append(index)
    yield members
