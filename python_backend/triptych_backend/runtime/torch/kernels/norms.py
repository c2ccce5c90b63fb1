"""A residual addition and the norm that follows it, in one pass over the tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from triptych_models.layers.ops import Norm


@triton.jit
def add_norm_kernel(
    residual: tl.tensor,
    change: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    """One token. `CENTRED` makes it a layer norm, and otherwise it is an RMS norm."""
    channels = tl.arange(0, PADDED_WIDTH)
    real = channels < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + channels
    x = tl.load(residual + places, mask=real, other=0.0).to(tl.float32)
    x += tl.load(change + places, mask=real, other=0.0).to(tl.float32)
    tl.store(sums + places, x, mask=real)
    if CENTRED:
        x = tl.where(real, x - tl.sum(x, axis=0) / WIDTH, 0.0)
    x /= tl.sqrt(tl.sum(x * x, axis=0) / WIDTH + eps)
    x *= tl.load(weight + channels, mask=real, other=0.0).to(tl.float32)
    if CENTRED:
        x += tl.load(bias + channels, mask=real, other=0.0).to(tl.float32)
    tl.store(out + places, x, mask=real)


class AddNorm(nn.Module):
    """(x, change) -> their sum, and its norm in `dtype`."""

    def __init__(self, norm: Norm, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm = norm
        self._dtype = dtype

    def forward(self, x: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        norm = self.norm
        num_tokens, width = x.shape
        sums = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, change.dtype))
        out = x.new_empty(x.shape, dtype=self._dtype)
        padded_width = triton.next_power_of_2(width)
        add_norm_kernel[(num_tokens,)](
            x.contiguous(),
            change.contiguous(),
            norm.weight,
            norm.bias if isinstance(norm, nn.LayerNorm) else norm.weight,
            sums,
            out,
            norm.eps,
            WIDTH=width,
            PADDED_WIDTH=padded_width,
            CENTRED=isinstance(norm, nn.LayerNorm),
            num_warps=min(8, max(1, padded_width // 256)),
        )
        return sums, out
