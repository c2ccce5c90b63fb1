"""A mixture of experts whose shapes do not depend on the router's choices.

The (token, expert) pairs are sorted by expert, and each expert's programs walk its own run of them.
Weights are read where they lie, and those of an expert that nobody chose are not read at all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from triptych_backend.runtime.torch.kernels.gating import silu_gate
from triptych_models.layers.experts import Experts

# A program's pairs and outputs: for decoding, where an expert has a few pairs and its weights are
# spread over many programs; and for prompts.
_FEW_PAIRS = 16
_SMALL_TILE = _FEW_PAIRS, 32
_LARGE_TILE = 64, 64
_INPUT_BYTES_PER_PASS = 128


@triton.jit
def grouped_product_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    bounds: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Some outputs of one expert, for all of its pairs. Pair p reads row p // PAIRS_PER_ROW."""
    expert = tl.program_id(1)
    outputs = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    real_outputs = outputs < OUTPUTS
    weight_rows = weights + (expert.to(tl.int64) * OUTPUTS + outputs) * INPUTS
    end = tl.load(bounds + expert + 1)
    for first in range(tl.load(bounds + expert), end, TILE_PAIRS):
        places = first + tl.arange(0, TILE_PAIRS)
        real_pairs = places < end
        own = tl.load(pairs + places, mask=real_pairs, other=0)
        input_rows = x + own // PAIRS_PER_ROW * INPUTS
        product = tl.zeros([TILE_PAIRS, TILE_OUTPUTS], tl.float32)
        for start in range(0, INPUTS, TILE_INPUTS):
            inputs = start + tl.arange(0, TILE_INPUTS)
            real_inputs = inputs < INPUTS
            left_mask = real_pairs[:, None] & real_inputs[None, :]
            left = tl.load(input_rows[:, None] + inputs[None, :], mask=left_mask, other=0.0)
            right_mask = real_inputs[:, None] & real_outputs[None, :]
            right = tl.load(weight_rows[None, :] + inputs[:, None], mask=right_mask, other=0.0)
            product = tl.dot(left, right, product, input_precision="ieee")
        real = real_pairs[:, None] & real_outputs[None, :]
        tl.store(out + own[:, None] * OUTPUTS + outputs[None, :], product, mask=real)


class GroupedExperts(nn.Module):
    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, x: Tensor) -> Tensor:
        experts = self.experts
        shares, chosen = experts.route(x)
        by_expert, pairs = chosen.flatten().sort()
        numbers = torch.arange(experts.count + 1, device=x.device)
        bounds = torch.searchsorted(by_expert, numbers, out_int32=True)
        rows = x.to(experts.down.dtype).contiguous()
        both = _grouped_product(rows, experts.gate_up, pairs, bounds)
        made = _grouped_product(silu_gate(both), experts.down, pairs, bounds)
        weighted: Tensor = made.unflatten(0, chosen.shape) * shares[..., None]
        return weighted.sum(1).to(x.dtype)


def _grouped_product(x: Tensor, weights: Tensor, pairs: Tensor, bounds: Tensor) -> Tensor:
    """x has a row for each token or for each pair -> [pairs, outputs]."""
    num_experts = len(bounds) - 1
    num_outputs = len(weights) // num_experts
    few = len(pairs) <= _FEW_PAIRS * num_experts
    tile_pairs, tile_outputs = _SMALL_TILE if few else _LARGE_TILE
    out = x.new_empty(len(pairs), num_outputs)
    grouped_product_kernel[triton.cdiv(num_outputs, tile_outputs), num_experts](
        x,
        weights,
        out,
        pairs,
        bounds,
        INPUTS=x.shape[1],
        OUTPUTS=num_outputs,
        PAIRS_PER_ROW=len(pairs) // len(x),
        TILE_PAIRS=tile_pairs,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=(2 if few else 1) * _INPUT_BYTES_PER_PASS // x.element_size(),
        num_stages=3,
    )
    return out
