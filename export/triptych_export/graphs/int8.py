"""The arithmetic of int8 weights."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from triptych_export.graphs.calibration import ChannelSizes

_SMALLEST_BLOCK = 16


@dataclass(frozen=True)
class Int8:
    """Weights, and at run time each row of activations, get one scale per `block` channels.

    Scales never span rows, so a request's answer does not depend on its neighbours in a batch.
    """

    block: int
    sizes: ChannelSizes
    wide_head: bool = False

    @property
    def label(self) -> str:
        return f"int8, blocks of {self.block}" + (", fp32 head" if self.wide_head else "")

    def block_for(self, channels: int) -> int:
        return min(self.block, max(_SMALLEST_BLOCK, 1 << (channels - 1).bit_length()))


def balance(size: Tensor, weight: Tensor) -> Tensor:
    """Per channel, what to divide activations and multiply weights [out, in] by.

    A few channels of a transformer are far larger than the rest and would set their block's
    scale. This leaves activations and weights equally uneven, which minimises the rounding error.
    """
    weight_size = weight.square().mean(0).sqrt()
    size, weight_size = (x.clamp(min=float(x.mean()) * 0.01 + 1e-12) for x in (size, weight_size))
    return (size / weight_size).sqrt()


def quantise(weight: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """[out, in] -> uint8 codes around 128 [out, blocks, block], and scales [out, blocks]."""
    blocks = functional.pad(weight, (0, -weight.shape[1] % block)).unflatten(1, (-1, block))
    scales = (blocks.abs().amax(-1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (blocks / scales[..., None]).round_().add_(128).to(torch.uint8)
    return codes, scales
