"""The paged cache, and what a network's attention calls. Networks know nothing of its layout."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from triptych_backend.runtime.cache_ops import BLOCK_SIZE, CopyBlock
from triptych_backend.runtime.device.hardware import Device
from triptych_models.layers.ops import CausalAttention


class AttentionBackend(Protocol):
    """Made for one `ForwardBatch`."""

    def attend(self, op: CausalAttention, qkv: Tensor) -> Tensor:
        """Write the tokens' keys and values, then attend. qkv [tokens, ...] -> like the queries."""


class PagedCache:
    """`tensors` is [layers, keys or values, blocks * BLOCK_SIZE, kv heads, head size].

    It is never cleared, so a backend must not let what lies past a sequence's end reach a product:
    a weight of zero would not stop a NaN.
    """

    def __init__(
        self,
        layers: Sequence[CausalAttention],
        num_blocks: int,
        dtype: torch.dtype,
        device: Device,
    ) -> None:
        shape = len(layers), 2, num_blocks * BLOCK_SIZE, layers[0].kv_heads, layers[0].head_size
        self.num_blocks = num_blocks
        self.tensors = torch.empty(shape, dtype=dtype, device=device.where)
        self._device = device

    def copy(self, ops: Sequence[CopyBlock]) -> None:
        # A target that was freed at once may have been handed out again. Its last copy counts.
        source_of = {op.target: op.source for op in ops}
        targets, sources = self._device.upload(np.array([[*source_of], [*source_of.values()]]))
        blocks = self.tensors.unflatten(2, (-1, BLOCK_SIZE))
        blocks[:, :, targets] = blocks[:, :, sources]
