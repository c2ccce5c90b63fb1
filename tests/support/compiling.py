"""Compiles the kernels for a GPU that is not there: `python compiling.py 90`.

The product's own calls launch them, at the sizes of real models, so Triton specialises them as it
would on that GPU. Prints each kernel's name, and the bytes of its cubin and its shared memory.
"""

import sys

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

from triptych_backend.runtime.attention.backend import PagedCache
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.torch.kernel_check import batch_of, kernel_attention
from triptych_backend.runtime.torch.kernels.experts import GroupedExperts
from triptych_backend.runtime.torch.kernels.gating import silu_gate
from triptych_backend.runtime.torch.kernels.norms import AddNorm
from triptych_backend.runtime.torch.kernels.sampling import race
from triptych_models.layers.experts import Experts
from triptych_models.layers.ops import CausalAttention, QueryKeyNorm

# Heads, key heads, head size, whether it rotates, and type: GPT-2, Llama 1B, OPT-2.7B and Qwen2-7B.
ATTENTION = [
    (12, 12, 64, False, torch.float16),
    (32, 8, 64, True, torch.float16),
    (32, 32, 80, False, torch.float32),
    (28, 4, 128, True, torch.bfloat16),
]


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, *arguments, _run=triton.JITFunction.run, **options):
    compiled = _run(kernel, *arguments, **{**options, "warmup": True})
    print(compiled.name, len(compiled.asm["cubin"]), compiled.metadata.shared)


def attend(op, dtype, rotary, norm=None):
    device, width = Device(), (op.heads + 2 * op.kv_heads) * op.head_size
    for lengths in ([(9, 1)], [(0, 99), *[(9, 1)] * 40]):
        batch = batch_of(lengths)
        cache = PagedCache([op], batch.block_tables.size, dtype, device)
        qkv = torch.zeros(len(batch.positions), width, dtype=dtype)
        rotation = (torch.zeros(len(qkv), op.head_size),) * 2 if rotary else None
        kernel_attention(batch, op, cache, device).attend(op, qkv, rotation, norm)


def main():
    triton.runtime.driver.set_active(AbsentGpu())
    triton.JITFunction.run = compile_only
    race(torch.zeros(2, 50257), torch.zeros(2, 1, dtype=torch.int64))
    for heads, kv_heads, size, rotary, dtype in ATTENTION:
        attend(CausalAttention(0, heads, size, 0.1, kv_heads), dtype, rotary)
        x = torch.zeros(2, heads * size, dtype=dtype)
        AddNorm((nn.RMSNorm if rotary else nn.LayerNorm)(heads * size, 1e-5), dtype)(x.float(), x)
        silu_gate(x)
        experts = Experts(1280, 896, 2, 2, 1.0).to(dtype)
        experts.router.data = experts.router.float()
        for tokens in (1, 40):
            GroupedExperts(experts)(torch.zeros(tokens, 1280))
    # Gemma 3 1B's: a sliding window, a norm on the queries and keys, and the widest heads.
    op = CausalAttention(0, 4, 256, 0.1, kv_heads=1, window=512)
    attend(op, torch.bfloat16, rotary=True, norm=QueryKeyNorm(4, 1, 256, 1e-6))


if __name__ == "__main__":
    with torch.no_grad():
        main()
