"""A mixture of experts, as one operation."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Experts(nn.Module):
    """Each token goes through its likeliest few gated MLPs, which are weighted by their likelihood.

    The experts' matrices lie one below the other, and in `gate_up` each has its gate's first.
    """

    def __init__(self, width: int, inner: int, count: int, chosen: int, factor: float) -> None:
        super().__init__()
        self.count = count
        self.chosen = chosen
        self.factor = factor
        self.router = nn.Parameter(torch.zeros(count, width))
        self.gate_up = nn.Parameter(torch.zeros(count * 2 * inner, width))
        self.down = nn.Parameter(torch.zeros(count * width, inner))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        shares, experts = self.route(tokens)
        out = torch.zeros_like(tokens, dtype=torch.float32)
        for expert in experts.unique().tolist():
            which, rank = (experts == expert).nonzero().unbind(1)
            out.index_add_(
                0, which, self.through(expert, tokens[which]) * shares[which, rank, None]
            )
        return out.to(x.dtype).view_as(x)

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For each token, [chosen] weights in fp32, and the experts that they are for."""
        shares, experts = (
            functional.linear(tokens.float(), self.router).softmax(-1).topk(self.chosen)
        )
        return shares * self.factor, experts

    def through(self, expert: int, tokens: Tensor) -> Tensor:
        gate_up, down = (
            w.unflatten(0, (self.count, -1))[expert] for w in (self.gate_up, self.down)
        )
        gate, up = (tokens.to(down.dtype) @ gate_up.mT).chunk(2, dim=-1)
        out: Tensor = (functional.silu(gate) * up) @ down.mT
        return out
