"""A mixture of experts, as one operation."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Experts(nn.Module):
    """Each row goes through its likeliest few gated MLPs, which are weighted by their likelihood.

    The experts' matrices lie one below the other, and in `gate_up` each has its gate's first.
    """

    def __init__(self, width: int, inner: int, count: int, chosen: int, factor: float) -> None:
        super().__init__()
        self.count, self.chosen, self.factor = count, chosen, factor
        self.router = nn.Parameter(torch.zeros(count, width))
        self.gate_up = nn.Parameter(torch.zeros(count * 2 * inner, width))
        self.down = nn.Parameter(torch.zeros(count * width, inner))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        shares, experts = self.route(rows)
        out = torch.zeros_like(rows, dtype=torch.float32)
        for expert in experts.unique().tolist():
            which, rank = (experts == expert).nonzero().unbind(1)
            out.index_add_(0, which, self.through(expert, rows[which]) * shares[which, rank, None])
        return out.to(x.dtype).view_as(x)

    def route(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, [chosen] weights in fp32, and the experts that they are for."""
        shares, experts = functional.linear(rows.float(), self.router).softmax(-1).topk(self.chosen)
        return shares * self.factor, experts

    def through(self, expert: int, rows: Tensor) -> Tensor:
        gate_up, down = (
            w.unflatten(0, (self.count, -1))[expert] for w in (self.gate_up, self.down)
        )
        gate, up = (rows.to(down.dtype) @ gate_up.mT).chunk(2, dim=-1)
        out: Tensor = (functional.silu(gate) * up) @ down.mT
        return out
