import torch
from hypothesis import given
from hypothesis import strategies as st

from support.tiny import redraw
from triptych_backend.runtime.device.experts import BlockedExperts
from triptych_models.experts import Experts


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 300), st.sampled_from([0, 0.2, 5]))
@torch.no_grad()
def test_blocks_give_what_a_loop_over_the_chosen_experts_gives(count, chosen, rows, spread):
    """With no spread, every row chooses the same experts."""
    experts = redraw(Experts(6, 4, count, min(chosen, count), 1.5))
    x = torch.randn(6) + spread * torch.randn(1, rows, 6)
    torch.testing.assert_close(BlockedExperts(experts)(x), experts(x))
