"""The operations that networks are written in, besides torch's layers, `+` and `*`.

Each has its plain torch meaning here. Export treats it as a leaf and lowers it for the runtime.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from triptych_contract.errors import TriptychError, quote

# Tensor cores are slow on a product of odd width, so a half-precision head is padded to this.
VOCAB_MULTIPLE = 64
QUICK_GELU_SLOPE = 1.702

Norm = nn.LayerNorm | nn.RMSNorm

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(QUICK_GELU_SLOPE * x),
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


def _attend(
    q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float, bias: Tensor | None
) -> Tensor:
    size = q.shape[-1] // heads
    q, k, v = (x.unflatten(-1, (-1, size)).transpose(-3, -2) for x in (q, k, v))
    group = heads // k.shape[-3]
    if group > 1:
        k, v = (x.repeat_interleave(group, dim=-3) for x in (k, v))
    bias = None if bias is None else bias.to(q.dtype)
    mixed = functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    return mixed.transpose(-3, -2).flatten(-2)


class Attention(nn.Module):
    """q [batch, queries, width], k and v [batch, keys, width] -> like q.

    `bias` [batch, heads or 1, queries, keys] is added to the scores.
    """

    def __init__(self, heads: int, head_size: int, scale: float | None = None) -> None:
        super().__init__()
        self.heads = heads
        self.scale: float = scale or head_size**-0.5

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        return _attend(q, k, v, self.heads, self.scale, bias)


def flow_mask(count: int) -> Tensor:
    """Whether a row, of `count` image rows and then as many queries, sees another."""
    places = torch.arange(2 * count, device="cpu")
    return (places < count) | (places <= places[:, None])


class FlowAttention(Attention):
    """Image rows see each other, and a query sees them and the queries up to itself.

    q, k and v side by side [batch, 2 * count, ...] -> like q.
    """

    def __init__(self, heads: int, kv_heads: int, head_size: int, count: int) -> None:
        super().__init__(heads, head_size)
        self.kv_heads = kv_heads
        self.widths = [n * head_size for n in (heads, kv_heads, kv_heads)]
        self.mask = nn.Buffer(torch.where(flow_mask(count), 0.0, -torch.inf), persistent=False)

    def forward(self, qkv: Tensor) -> Tensor:  # type: ignore[override]
        q, k, v = qkv.split(self.widths, -1)
        return super().forward(q, k, v, self.mask)


class _OnTheCache(nn.Module):
    """With `kv_heads`, neighbouring heads share their keys and values."""

    def __init__(
        self, layer: int, heads: int, head_size: int, scale: float, kv_heads: int | None = None
    ) -> None:
        super().__init__()
        self.layer = layer
        self.heads = heads
        self.kv_heads = kv_heads or heads
        self.head_size = head_size
        self.scale = scale


class CausalAttention(_OnTheCache):
    """Each token sees its own sequence up to itself: q, k and v side by side -> like q.

    With a sliding `window`, it sees only that many tokens, of which it is the last.
    Here a sequence comes whole. A runtime's lowering keeps the earlier tokens in a KV cache.
    """

    def __init__(
        self,
        layer: int,
        heads: int,
        head_size: int,
        scale: float,
        kv_heads: int | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__(layer, heads, head_size, scale, kv_heads)
        self.window = window

    def forward(self, qkv: Tensor, bias: Tensor | None = None) -> Tensor:
        kv_width = self.kv_heads * self.head_size
        q, k, v = qkv.split([self.heads * self.head_size, kv_width, kv_width], -1)
        positions = torch.arange(qkv.shape[-2], device=qkv.device)
        mask = causal_mask(positions[:, None], positions, self.window, qkv.dtype)
        return _attend(q, k, v, self.heads, self.scale, mask if bias is None else mask + bias)


def causal_mask(
    query_positions: Tensor, key_positions: Tensor, window: int | None, dtype: torch.dtype
) -> Tensor:
    """What to add to the scores: minus infinity where a query does not see a key, and else 0."""
    unseen = key_positions > query_positions
    if window:
        unseen |= key_positions <= query_positions - window
    return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)


def has_sliding_window(network: nn.Module) -> bool:
    return any(isinstance(op, CausalAttention) and op.window for op in network.modules())


class QueryKeyNorm(nn.Module):
    """An RMS norm on each head's query and key: q, k and v side by side -> the same shape.

    All queries share one scale, and all keys another. It computes in fp32.
    """

    def __init__(self, heads: int, kv_heads: int, head_size: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.kv_heads = kv_heads
        self.head_size = head_size
        self.eps = eps
        self.query = nn.Parameter(torch.ones(head_size))
        self.key = nn.Parameter(torch.ones(head_size))

    def forward(self, qkv: Tensor) -> Tensor:
        by_head = qkv.unflatten(-1, (-1, self.head_size))
        q, k, v = by_head.split([self.heads, self.kv_heads, self.kv_heads], dim=-2)
        q = functional.rms_norm(q.float(), [self.head_size], self.query.float(), self.eps)
        k = functional.rms_norm(k.float(), [self.head_size], self.key.float(), self.eps)
        return torch.cat([q.to(v.dtype), k.to(v.dtype), v], dim=-2).flatten(-2)


class CrossAttention(_OnTheCache):
    """q [..., tokens, width] sees `source` [..., its tokens, 2 * layers * width]: k, v by layer.

    A runtime's lowering has no `source`. It reads this layer's cache, of which `mask` leaves the
    source's tokens.
    """

    def forward(self, q: Tensor, mask: Tensor, source: Tensor) -> Tensor:
        k, v = source.split(q.shape[-1], dim=-1)[2 * self.layer :][:2]
        return _attend(q, k, v, self.heads, self.scale, mask)


class RelativeBias(nn.Module):
    """T5's: distances [batch, queries, keys] -> a bias [batch, heads, queries, keys].

    Near distances have a bucket each, and far ones share buckets that grow logarithmically.
    """

    def __init__(self, heads: int, buckets: int, reach: int, both_ways: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(buckets, heads))
        self.reach = reach
        distances = torch.arange(-reach, reach + 1, device="cpu")
        count = buckets // 2 if both_ways else buckets
        gaps = distances.abs() if both_ways else (-distances).clamp(min=0)
        near = count // 2
        shares = (gaps.clamp(min=near) / near).log() / math.log(reach / near)
        far = (near + (shares * (count - near)).long()).clamp(max=count - 1)
        found = torch.where(gaps < near, gaps, far)
        if both_ways:  # Later tokens have the second half of the buckets.
            found = torch.where(distances > 0, found + count, found)
        # Worked out once, on the host: a device's logarithm could round across a boundary.
        self.buckets = nn.Buffer(found, persistent=False)

    def forward(self, distances: Tensor) -> Tensor:
        places = distances.clamp(-self.reach, self.reach) + self.reach
        return self.weight[self.buckets[places]].permute(0, 3, 1, 2)


class Join(nn.Module):
    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.axis)


class Rows(nn.Module):
    """Some rows of each item of a batch."""

    def __init__(self, start: int, stop: int = 2**31 - 1) -> None:
        super().__init__()
        self.start, self.stop = start, stop

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.start : self.stop]


class Reshape(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape)


class MeanRow(nn.Module):
    """[batch, rows, width] -> [batch, 1, width]."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1, keepdim=True)


class PixelShuffle(nn.Module):
    """Joins each square of `factor` x `factor` patches into one row, in reading order.

    [batch, side * side, width] -> [batch, (side / factor) ** 2, width * factor ** 2].
    """

    def __init__(self, side: int, width: int, factor: int) -> None:
        super().__init__()
        squares = side // factor
        self.apart = (-1, squares, factor, squares, factor * width)
        self.joined = (-1, squares**2, width * factor**2)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.apart).transpose(2, 3).reshape(self.joined)


class Patches(nn.Module):
    """pixels [batch, 3, size, size] -> [batch, tokens, width]: any class token, then patches."""

    def __init__(
        self, image_size: int, patch_size: int, width: int, class_token: bool, bias: bool
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, width, patch_size, stride=patch_size, bias=bias)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width)) if class_token else None
        num_tokens = int(class_token) + (image_size // patch_size) ** 2
        self.positions = nn.Parameter(torch.zeros(1, num_tokens, width))

    def forward(self, pixels: Tensor) -> Tensor:
        tokens: Tensor = self.conv(pixels).flatten(2).transpose(1, 2)
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(len(pixels), -1, -1), tokens], dim=1)
        return tokens + self.positions


class LearnedRows(nn.Module):
    """The same trained rows for each item of a batch: like [batch, ...] -> [batch, rows, width]."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, rows, width))

    def forward(self, like: Tensor) -> Tensor:
        return self.weight.expand(len(like), -1, -1)


class OutputHead(nn.Module):
    """The last norm and the vocabulary projection, together because int8 must fold them.

    x [tokens, width], logit_rows [n] -> hidden [tokens, width], logits [n, vocab].
    """

    def __init__(self, width: int, vocab_size: int, eps: float, rms: bool = False) -> None:
        super().__init__()
        self.norm: Norm = nn.RMSNorm(width, eps) if rms else nn.LayerNorm(width, eps)
        self.vocab = nn.Linear(width, vocab_size, bias=False)

    def forward(self, x: Tensor, logit_rows: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.norm(x)
        return hidden, self.logits(hidden.flatten(0, -2)[logit_rows])

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.vocab(hidden)
        return logits
