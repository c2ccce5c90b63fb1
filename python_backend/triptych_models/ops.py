"""The operations that networks are written in, besides Linear, LayerNorm, Embedding and `+`.

Each has its plain torch meaning here. Export treats it as a leaf and lowers it for the runtime.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from triptych_contract.errors import TriptychError, quote

# Tensor cores are slow on a product of odd width, so a half-precision head is padded to this.
VOCAB_MULTIPLE = 64

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}
_ALIASES = {
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python": "gelu",
    "swish": "silu",
}


class Activation(nn.Module):
    """An activation function, by the name that a checkpoint's config gives it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.kind = _ALIASES.get(name, name)
        if self.kind not in _FUNCTIONS:
            known = ", ".join(sorted({*_FUNCTIONS, *_ALIASES}))
            raise TriptychError(f"activation {quote(name)} is not implemented; these are: {known}")

    def forward(self, x: Tensor) -> Tensor:
        return _FUNCTIONS[self.kind](x)


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float, causal: bool) -> Tensor:
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(-3, -2) for x in (q, k, v))
    mixed = functional.scaled_dot_product_attention(q, k, v, scale=scale, is_causal=causal)
    return mixed.transpose(-3, -2).flatten(-2)


class Attention(nn.Module):
    """Unmasked attention: q [batch, rows, width], k and v [batch, others, width] -> like q."""

    def __init__(self, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads = heads
        self.scale: float = head_size**-0.5

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _attend(q, k, v, self.heads, self.scale, causal=False)


class CausalAttention(nn.Module):
    """Each row sees its own sequence up to itself: qkv [..., rows, 3 * width] -> [..., width].

    Here a sequence comes whole. A runtime's lowering keeps the earlier rows in a KV cache.
    """

    def __init__(self, layer: int, heads: int, head_size: int, scale: float) -> None:
        super().__init__()
        self.layer = layer
        self.heads = heads
        self.head_size = head_size
        self.scale = scale

    def forward(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.chunk(3, dim=-1)
        return _attend(q, k, v, self.heads, self.scale, causal=True)


class Patches(nn.Module):
    """pixels [batch, 3, size, size] -> [batch, 1 + patches, width], the class token first."""

    def __init__(self, image_size: int, patch_size: int, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, width, patch_size, stride=patch_size)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, 1 + (image_size // patch_size) ** 2, width))

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.conv(pixels).flatten(2).transpose(1, 2)
        first = self.class_token.expand(len(pixels), -1, -1)
        return torch.cat([first, patches], dim=1) + self.positions


class LearnedRows(nn.Module):
    """The same trained rows for each item of a batch: like [batch, ...] -> [batch, rows, width]."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, rows, width))

    def forward(self, like: Tensor) -> Tensor:
        return self.weight.expand(len(like), -1, -1)


class OutputHead(nn.Module):
    """The last norm and the vocabulary projection, together because int8 must fold them.

    x [rows, width], logit_rows [n] -> hidden [rows, width], logits [n, vocab].
    """

    def __init__(self, width: int, vocab_size: int, eps: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, eps)
        self.vocab = nn.Linear(width, vocab_size, bias=False)

    def forward(self, x: Tensor, logit_rows: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.norm(x)
        return hidden, self.vocab(hidden.flatten(0, -2)[logit_rows])
