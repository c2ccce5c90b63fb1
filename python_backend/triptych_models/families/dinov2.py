"""DINOv2 as a plain ViT: its layer scales go into the weights, and its positions are resized."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triptych_models.configs import read_config
from triptych_models.families import vit
from triptych_models.weight_map import Stored, WeightMap, layer, part_of_layer

_USUAL = vit.VitConfig(patch_size=14, layer_norm_eps=1e-6)


@dataclass(frozen=True)
class _MlpOptions:
    mlp_ratio: float = 4.0
    use_swiglu_ffn: bool = False


def read(values: Mapping[str, Any]) -> vit.VitConfig:
    """At the size that the checkpoint's positions were made for."""
    config = read_config(vit.VitConfig, {**dataclasses.asdict(_USUAL), **values})
    mlp = read_config(_MlpOptions, values)
    inner = int(config.hidden_size * mlp.mlp_ratio)
    if not mlp.use_swiglu_ffn:
        return replace(config, intermediate_size=inner)
    inner = int(inner * 2 / 3)
    inner += -inner % 8
    return replace(config, intermediate_size=inner, hidden_act="silu", has_gated_mlp=True)


def weight_map(config: vit.VitConfig, stored_side: int, keys: Collection[str]) -> WeightMap:
    """`stored_side` is how many patches wide the checkpoint's table of positions is."""
    parameters = {
        "patches.class_token": Stored("embeddings.cls_token"),
        "patches.positions": Stored(
            "embeddings.position_embeddings",
            shape=(1, 1 + stored_side**2, config.hidden_size),
            convert=partial(_resized, old_side=stored_side, new_side=config.patches_per_side),
        ),
        **layer("patches.conv", "embeddings.patch_embeddings.projection"),
        **layer("norm", "layernorm"),
    }
    for index in range(config.num_hidden_layers):
        ours, theirs = f"blocks.{index}", f"encoder.layer.{index}"
        parameters |= layer(f"{ours}.attention_norm", f"{theirs}.norm1")
        parameters |= layer(f"{ours}.mlp_norm", f"{theirs}.norm2")
        for part in ("query", "key", "value"):
            parameters |= layer(f"{ours}.{part}", f"{theirs}.attention.attention.{part}")
        if config.has_gated_mlp:
            joined = f"{theirs}.mlp.weights_in.weight", f"{theirs}.mlp.weights_in.bias"
            for place, name in enumerate(("gate", "up")):
                parameters |= part_of_layer(
                    f"{ours}.{name}", joined, place=place, count=2, rows=config.intermediate_size
                )
        else:
            parameters |= layer(f"{ours}.up", f"{theirs}.mlp.fc1")
        down = "mlp.weights_out" if config.has_gated_mlp else "mlp.fc2"
        for name, key, scale in (
            ("attention_out", "attention.output.dense", "layer_scale1"),
            ("down", down, "layer_scale2"),
        ):
            for parameter, stored in layer(f"{ours}.{name}", f"{theirs}.{key}").items():
                parameters[parameter] = replace(stored, scaled_by=f"{theirs}.{scale}.lambda1")
    base = "dinov2." if any(key.startswith("dinov2.") for key in keys) else ""
    return WeightMap(parameters, ignored=(r"embeddings\.mask_token",)).under(base)


def _resized(table: Tensor, old_side: int, new_side: int) -> Tensor:
    if old_side == new_side:
        return table
    plane = table[:, 1:].unflatten(1, (old_side, old_side)).permute(0, 3, 1, 2)
    plane = functional.interpolate(plane, size=(new_side, new_side), mode="bicubic")
    return torch.cat([table[:, :1], plane.flatten(2).transpose(1, 2)], dim=1)
