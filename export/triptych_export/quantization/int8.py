"""The arithmetic of int8 weights."""

import math
from dataclasses import dataclass
from fnmatch import fnmatch

import torch
from torch import Tensor
from torch.nn import functional

from triptych_export.quantization.calibration import ChannelSizes

SMALLEST_BLOCK = 16
# In place of a block's size: one scale for each output's weights, and one for each row.
WHOLE_ROWS = -1
_MIXED_CHANNELS = 64


@dataclass(frozen=True)
class Int8:
    """Weights, and on the CPU each row of activations, get one scale per `block` channels.

    Scales never span rows, so a request's answer does not depend on its neighbours in a batch.
    With no `block`, only weights are int8, with one scale for each output. With no `sizes`,
    channels are not balanced: where activations are not rounded, that does more harm than good.
    """

    sizes: ChannelSizes
    block: int | None
    # Modules that get the smallest blocks, and modules that stay in floats.
    fine: tuple[str, ...] = ()
    wide: tuple[str, ...] = ()
    # Modules that get `WHOLE_ROWS`, which rounds more and is over twice as fast on many rows.
    by_rows: tuple[str, ...] = ()
    grouped: tuple[str, ...] = ()  # Those among them that do not.
    mixed: bool = False  # Whether channels go through `mix` before they are rounded by rows.

    def label(self, floats: str) -> str:
        parts = [f"int8 in groups of {self.block}" if self.block else f"int8 weights in {floats}"]
        if self.by_rows:
            kind = "mixed rows" if self.mixed else "rows"
            others = f" but {', '.join(self.grouped)}" if self.grouped else ""
            parts.append(f"by {kind} in {', '.join(self.by_rows)}{others}")
        if self.fine:
            parts.append(f"of {SMALLEST_BLOCK} in {', '.join(self.fine)}")
        if self.wide:
            parts.append(f"{floats} in {', '.join(self.wide)}")
        return "; ".join(parts)

    def block_for(self, layer: str, channels: int) -> int | None:
        """None where the layer stays in floats."""
        if _within(layer, self.wide):
            return None
        if not self.block:
            return channels
        if _within(layer, self.fine):
            return SMALLEST_BLOCK
        if _within(layer, self.by_rows) and not _within(layer, self.grouped):
            return WHOLE_ROWS
        return min(self.block, max(SMALLEST_BLOCK, 1 << (channels - 1).bit_length()))


def _within(layer: str, modules: tuple[str, ...]) -> bool:
    return any(fnmatch(f"{layer}.", f"{module}.*") for module in modules)


def balance(size: Tensor, weight: Tensor) -> Tensor:
    """Per channel, what to divide activations and multiply weights [out, in] by.

    A few channels of a transformer are far larger than the rest and would set their block's
    scale. This leaves activations and weights equally uneven, which minimises the rounding error.
    """
    # Adding the median keeps a channel that the calibration happened not to excite from being blown
    # up, and from then setting its block's scale on the day that it fires.
    activations, weights = (
        x + x.median() + 1e-20 for x in (size.square(), weight.square().mean(0))
    )
    return activations**0.25 / weights**0.25


def mixer(channels: int) -> Tensor:
    """An orthogonal matrix whose entries are all of one size: Hadamard's, with fixed random signs.

    Without the signs, what all channels share would pile up in the first.
    """
    size, matrix = math.gcd(channels, _MIXED_CHANNELS), torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return torch.mul(matrix, signs / math.sqrt(size))


def mix(x: Tensor) -> Tensor:
    """Spreads each large value over its neighbours, so that it no longer sets the row's scale.

    A product is unchanged when both its sides are mixed.
    """
    matrix = mixer(x.shape[-1])
    return torch.matmul(torch.unflatten(x, -1, (-1, len(matrix))), matrix).flatten(-2)


def quantise(weight: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """[out, in] -> uint8 codes around 128 [out, blocks, block], and scales [out, blocks]."""
    blocks = functional.pad(weight, (0, -weight.shape[1] % block)).unflatten(1, (-1, block))
    scales = (blocks.abs().amax(-1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (blocks / scales[..., None]).round_().add_(128).to(torch.uint8)
    return codes, scales


def quantise_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] -> int8 codes [in, out], and scales [out].

    Without VNNI, the kernel adds the products of two neighbouring channels in 16 bits, and clips.
    An activation's code is from 0 to 255, so the two weights' codes may add up to 128.
    """
    pairs = functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(-1)
    largest = torch.maximum(weight.abs().amax(1), pairs.abs().amax(1))
    scales = (largest / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return (weight / scales[:, None]).round_().to(torch.int8).T, scales
