"""DeepEncoder V2's first half: SAM's ViT, its neck, and two convolutions that each halve it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from triptych_models.configs import head_size
from triptych_models.layers import ops, planes
from triptych_models.weight_map import Stored, WeightMap, layer

_NECK_EPS = 1e-6


@dataclass(frozen=True)
class SamConfig:
    """The position tables were trained for `image_size`, and are resized for `input_size`."""

    input_size: int = 1024
    image_size: int = 1024
    patch_size: int = 16
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    mlp_dim: int = 3072
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-6
    window_size: int = 14
    global_attn_indexes: Sequence[int] = (2, 5, 8, 11)
    output_channels: int = 256
    downsample_channels: Sequence[int] = (512, 896)

    @property
    def side(self) -> int:
        return self.input_size // self.patch_size

    @property
    def num_tokens(self) -> int:
        return math.ceil(self.side / 4) ** 2

    def window(self, index: int) -> int | None:
        return None if index in self.global_attn_indexes else self.window_size


class Block(nn.Module):
    def __init__(self, config: SamConfig, window: int | None) -> None:
        super().__init__()
        width = config.hidden_size
        heads = config.num_attention_heads
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.padding = planes.ZeroRow() if window else None
        self.qkv = nn.Linear(width, 3 * width)
        self.attention = planes.PlaneAttention(heads, head_size(width, heads), config.side, window)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.up = nn.Linear(width, config.mlp_dim)
        self.activation = ops.Activation(config.hidden_act)
        self.down = nn.Linear(config.mlp_dim, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        qkv = self.qkv(normed if self.padding is None else self.padding(normed))
        x = x + self.attention_out(self.attention(qkv))
        out: Tensor = x + self.down(self.activation(self.up(self.mlp_norm(x))))
        return out


class Sam(nn.Module):
    def __init__(self, config: SamConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        side = config.side
        neck = config.output_channels
        middle, last = config.downsample_channels

        def convolution(ins: int, outs: int, size: int, stride: int, side: int) -> nn.Module:
            conv = nn.Conv2d(ins, outs, size, stride, padding=size // 2, bias=False)
            return planes.Convolution(conv, side)

        self.patches = planes.Convolution(nn.Conv2d(3, width, config.patch_size, config.patch_size))
        self.positions = ops.LearnedRows(side**2, width)
        self.blocks = nn.ModuleList(
            Block(config, config.window(index)) for index in range(config.num_hidden_layers)
        )
        self.neck = nn.Sequential(
            convolution(width, neck, 1, 1, side),
            nn.LayerNorm(neck, _NECK_EPS),
            convolution(neck, neck, 3, 1, side),
            nn.LayerNorm(neck, _NECK_EPS),
            convolution(neck, middle, 3, 2, side),
            convolution(middle, last, 3, 2, math.ceil(side / 2)),
        )

    def forward(self, pixel_values: Tensor) -> Tensor:
        """[images, 3, size, size] -> [images, tokens, width]."""
        x = self.patches(pixel_values) + self.positions(pixel_values)
        for block in self.blocks:
            x = block(x)
        features: Tensor = self.neck(x)
        return features


def _resized_positions(side: int, table: Tensor) -> Tensor:
    if side != table.shape[1]:
        planes = table.permute(0, 3, 1, 2)
        planes = functional.interpolate(planes, side, mode="bicubic", antialias=True)
        table = planes.permute(0, 2, 3, 1)
    return table.flatten(1, 2)


def _by_pair(span: int, table: Tensor) -> Tensor:
    """A row for each distance -> [span, span, head size], for each place and each other."""
    resized: Tensor = functional.interpolate(table.T[None], 2 * span - 1, mode="linear")[0].T
    places = torch.arange(span)
    return resized[places[:, None] - places + span - 1]


def weight_map(config: SamConfig) -> WeightMap:
    trained = config.image_size // config.patch_size
    width = config.hidden_size
    resize = partial(_resized_positions, config.side)
    parameters = {
        "positions.weight": Stored("pos_embed", shape=(1, trained, trained, width), convert=resize),
        **layer("patches.conv", "patch_embed.proj"),
        **layer("neck.1", "neck.1"),
        **layer("neck.3", "neck.3"),
    }
    for index, key in ((0, "neck.0"), (2, "neck.2"), (4, "net_2"), (5, "net_3")):
        parameters[f"neck.{index}.conv.weight"] = Stored(f"{key}.weight")
    for index in range(config.num_hidden_layers):
        ours = f"blocks.{index}"
        theirs = f"blocks.{index}"
        window = config.window(index)
        shape = 2 * (window or trained) - 1, width // config.num_attention_heads
        for name, key in (("by_line", "rel_pos_h"), ("by_column", "rel_pos_w")):
            parameters[f"{ours}.attention.{name}"] = Stored(
                f"{theirs}.attn.{key}",
                shape=shape,
                convert=partial(_by_pair, window or config.side),
            )
        parameters |= layer(f"{ours}.attention_norm", f"{theirs}.norm1")
        parameters |= layer(f"{ours}.qkv", f"{theirs}.attn.qkv")
        parameters |= layer(f"{ours}.attention_out", f"{theirs}.attn.proj")
        parameters |= layer(f"{ours}.mlp_norm", f"{theirs}.norm2")
        parameters |= layer(f"{ours}.up", f"{theirs}.mlp.lin1")
        parameters |= layer(f"{ours}.down", f"{theirs}.mlp.lin2")
    return WeightMap(parameters).under("model.sam_model.")
