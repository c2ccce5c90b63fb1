"""Rotary positions, as operations. A head's first half is paired with its second."""

import torch
from torch import Tensor, nn

CosSin = tuple[Tensor, Tensor]


class Angles(nn.Module):
    """positions [...] -> each channel's cosine and signed sine, both [..., 1, 2, head size / 2].

    With `count` it takes nothing, and the positions are the first so many.
    """

    def __init__(self, frequencies: Tensor, count: int = 0) -> None:
        super().__init__()
        both_halves = torch.stack([-frequencies, frequencies])[None]
        self.frequencies = nn.Buffer(both_halves, persistent=False)
        self.fixed = nn.Buffer(torch.arange(count, device="cpu")[None], persistent=False)

    def forward(self, positions: Tensor | None = None) -> CosSin:
        places = self.fixed if positions is None else positions
        angles = places[..., None, None, None].float() * self.frequencies
        return angles.cos(), angles.sin()


class Rotate(nn.Module):
    """Turns the first `turned` heads of x [..., heads * head size]: the queries and the keys."""

    def __init__(self, turned: int, head_size: int) -> None:
        super().__init__()
        self.turned = turned
        self.head_size = head_size

    def forward(self, x: Tensor, cos_sin: CosSin) -> Tensor:
        cos, sin = cos_sin
        heads = x.unflatten(-1, (-1, 2, self.head_size // 2))
        some, rest = heads[..., : self.turned, :, :], heads[..., self.turned :, :, :]
        turned = some * cos + some.flip(-2) * sin
        return torch.cat([turned.to(x.dtype), rest], dim=-3).flatten(-3)
