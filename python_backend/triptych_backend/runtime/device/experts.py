"""Experts in shapes that do not depend on the router's choices, so a GPU is never waited for."""

import torch
from torch import Tensor, nn

from triptych_contract.step_shapes import bucket
from triptych_models.experts import Experts

_MOST_BLOCK_ROWS = 256


class BlockedExperts(nn.Module):
    """The (row, expert) pairs are laid out in blocks of one size, each block for one expert.

    There are as many blocks as the worst choices could need, and each gathers its expert's weights.
    """

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, x: Tensor) -> Tensor:
        rows, count = x.flatten(0, -2), self.experts.count
        shares, experts = self.experts.route(rows)
        pairs, used = experts.numel(), min(count, experts.numel())
        size = 1 if pairs <= count else bucket(-(-4 * pairs // count), _MOST_BLOCK_ROWS)
        num_blocks = used + (pairs - used) // size

        # [pairs, experts]: how many pairs up to this one chose each expert.
        chosen = experts.view(-1, 1)
        so_far = (chosen == torch.arange(count, device=x.device)).cumsum(0)
        blocks = (so_far[-1] + size - 1) // size
        ends = blocks.cumsum(0)
        places = ((ends - blocks)[chosen] * size + so_far.gather(1, chosen) - 1).view_as(experts)
        owners = (torch.arange(num_blocks, device=x.device)[:, None] >= ends[:-1]).sum(1)

        laid_out = rows.new_zeros(num_blocks * size, rows.shape[1])
        laid_out[places] = rows[:, None]
        made = self.experts.through(owners, laid_out.view(num_blocks, size, -1)).flatten(0, 1)
        return (made[places] * shares[..., None]).sum(1).to(x.dtype).view_as(x)
