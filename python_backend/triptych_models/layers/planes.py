"""Operations on rows that lie on a square plane, one line of it after another."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from triptych_models.layers.ops import Attention


class Convolution(nn.Module):
    """Rows [batch, side * side, channels], or with no `side` pixels [batch, 3, ...] -> rows."""

    def __init__(self, conv: nn.Conv2d, side: int | None = None) -> None:
        super().__init__()
        self.conv = conv
        self.side = side

    def forward(self, x: Tensor) -> Tensor:
        planes = x.mT.unflatten(2, (self.side, self.side)) if self.side else x
        rows: Tensor = self.conv(planes).flatten(2).mT
        return rows


class ZeroRow(nn.Module):
    """Adds one after each item's rows."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(x, (0, 0, 0, 1))


class PlaneAttention(Attention):
    """SAM's: q, k and v side by side [batch, side * side, 3 * width] -> like q.

    With a `window`, rows see only their own. The input then has one more row, which stands for all
    the padding at the plane's right and bottom.

    A score's bias is the query times `by_line[its line, the key's]`, and the same for columns.
    As a matrix it would take 800 MB a layer. So the query gets those products as further channels,
    and the key its own line and column as ones among zeros, which lets a fused kernel add it.
    """

    def __init__(self, heads: int, head_size: int, side: int, window: int | None) -> None:
        super().__init__(heads, head_size)
        self.head_size, self.window = head_size, window
        self.span = span = window or side
        self.by_line = nn.Parameter(torch.zeros(span, span, head_size))
        self.by_column = nn.Parameter(torch.zeros(span, span, head_size))
        with torch.device("cpu"):
            cells = torch.arange(span**2)
            margin = -side % span
            ones = [functional.one_hot(at, span) for at in (cells // span, cells % span)]
            plane = torch.arange(side**2).view(side, side)
            plane = functional.pad(plane, (0, margin, 0, margin), value=side**2)
            order = plane.unfold(0, span, span).unfold(1, span, span).flatten()
        self.places = nn.Buffer(torch.cat(ones, dim=1)[:, None].float(), persistent=False)
        self.into_windows = nn.Buffer(order, persistent=False)
        self.from_windows = nn.Buffer(order.argsort()[: side**2], persistent=False)

    def forward(self, qkv: Tensor) -> Tensor:  # type: ignore[override]
        batch = len(qkv)
        span, size = self.span, self.head_size
        if self.window:
            qkv = qkv[:, self.into_windows]
        q, k, v = qkv.reshape(-1, span**2, 3, self.heads, size).unbind(2)
        plane = q.unflatten(1, (span, span))
        biases = [
            torch.einsum(f"blchd,{axis}kd->blchk", plane, (table / self.scale).to(q.dtype))
            for axis, table in (("l", self.by_line), ("c", self.by_column))
        ]
        q = torch.cat([plane, *biases], dim=-1).flatten(1, 2)
        k = torch.cat([k, self.places.to(k.dtype).expand(len(k), -1, self.heads, -1)], dim=-1)
        # The fused kernels want heads of one size, a multiple of 8.
        wide = q.shape[-1] + -q.shape[-1] % 8
        q, k, v = (functional.pad(x, (0, wide - x.shape[-1])).flatten(2) for x in (q, k, v))
        mixed: Tensor = super().forward(q, k, v).unflatten(2, (self.heads, wide))[..., :size]
        mixed = mixed.reshape(batch, -1, self.heads * size)
        return mixed[:, self.from_windows] if self.window else mixed
