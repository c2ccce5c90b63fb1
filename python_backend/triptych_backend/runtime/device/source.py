"""What an encoder and a decoder add to a device's step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triptych_backend.runtime import grids
from triptych_backend.runtime.batch import IMAGE
from triptych_backend.runtime.device.embedding import Table
from triptych_backend.runtime.device.grid_graph import DeviceGridGraph
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.slot_cache import SlotCache
from triptych_backend.runtime.device.slot_step import PaddedOutputs
from triptych_backend.runtime.sampling import NOT_FINITE
from triptych_backend.runtime.slots import SequenceSlice


def read_sources(
    encoder: DeviceGridGraph,
    sources: Sequence[SequenceSlice],
    table: Table,
    cache: SlotCache,
    device: Device,
) -> PaddedOutputs:
    """Run the encoder, and put its keys and values at the start of the sequences' caches."""
    assert cache.source_lengths is not None
    lengths = list(map(len, sources))
    ids = np.zeros((len(sources), max(lengths)), np.int64)
    for padded, one in zip(ids, sources, strict=True):
        padded[: len(one)] = one.token_ids.clip(min=0)
    embeds = table[device.upload(ids)]
    for index, one in enumerate(sources):
        if one.image_embeds is not None:
            offsets = device.upload(np.flatnonzero(one.token_ids == IMAGE))
            embeds[index, offsets] = device.upload(one.image_embeds).to(embeds.dtype)
    beside = {name: device.upload(one) for name, one in grids.source_inputs(lengths).items()}
    hidden, made = encoder.queue({"embeds": embeds, **beside})

    halves, _, heads, _, size = cache.tensors.shape
    by_head = made.unflatten(2, (halves, heads, size)).permute(0, 2, 3, 1, 4)
    for own, one, count in zip(by_head, sources, lengths, strict=True):
        cache.tensors[:, cache.batch_index_of[one.slot], :, :count] = own[:, :, :count]
        cache.source_lengths[cache.batch_index_of[one.slot]].fill_(count)
    tokens = torch.where(hidden.isfinite().flatten(1).all(1), 0, NOT_FINITE)
    return hidden, hidden[:, 0, :0], tokens


def decoder_inputs(
    positions: Tensor, others: Tensor, source_lengths: Tensor, num_cached: int
) -> dict[str, Tensor]:
    """As `grids.decoder_inputs`. `others` has the positions that each sequence can see."""
    in_source = (others < source_lengths[:, None])[:, None, None]
    in_source = in_source.expand(-1, -1, positions.shape[1], -1)
    return {
        "distances": others[:, None] - positions[..., None],
        "own_mask": torch.mul(in_source, grids.MASKED),
        "source_mask": torch.mul(~in_source[..., :num_cached], grids.MASKED),
    }
