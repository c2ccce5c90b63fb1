"""What an encoder and a decoder add to a device's step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triptych_backend.runtime import grids
from triptych_backend.runtime.device.cache import DeviceCache
from triptych_backend.runtime.device.grid_graph import DeviceGridGraph
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.step import NOT_FINITE, StepOutputs, Table
from triptych_backend.runtime.protocol import Segment


def read_sources(
    encoder: DeviceGridGraph,
    sources: Sequence[Segment],
    table: Table,
    cache: DeviceCache,
    device: Device,
) -> StepOutputs:
    """Run the encoder, and put its keys and values at the start of the sequences' lines."""
    assert cache.source_lengths is not None
    lengths = list(map(len, sources))
    ids = np.zeros((len(sources), max(lengths)), np.int64)
    for line, one in zip(ids, sources, strict=True):
        line[len(one) - len(one.ids) : len(one)] = one.ids
    embeds = table[device.upload(ids)]
    for index, one in enumerate(sources):
        if one.image_rows is not None:
            device.upload(one.image_rows, embeds[index, : len(one.image_rows)])
    beside = {name: device.upload(one) for name, one in grids.source_inputs(lengths).items()}
    hidden, made = encoder.queue({"embeds": embeds, **beside})

    halves, _, heads, _, size = cache.tensors.shape
    by_head = made.unflatten(2, (halves, heads, size)).permute(0, 2, 3, 1, 4)
    for rows, one, count in zip(by_head, sources, lengths, strict=True):
        cache.tensors[:, cache.line_of[one.slot], :, :count] = rows[:, :, :count]
        cache.source_lengths[cache.line_of[one.slot]].fill_(count)
    tokens = ~hidden.isfinite().flatten(1).all(1) * NOT_FINITE
    return hidden, hidden[:, 0, :0], tokens


def decoder_inputs(
    positions: Tensor, others: Tensor, source_lengths: Tensor, num_cached: int
) -> dict[str, Tensor]:
    """As `grids.decoder_inputs`. `others` has the positions of the rows that a line can see."""
    in_source = (others < source_lengths[:, None])[:, None, None]
    in_source = in_source.expand(-1, -1, positions.shape[1], -1)
    return {
        "distances": others[:, None] - positions[..., None],
        "own_mask": torch.mul(in_source, grids.MASKED),
        "source_mask": torch.mul(~in_source[..., :num_cached], grids.MASKED),
    }
