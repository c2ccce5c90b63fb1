"""Bringing both layouts to one: transformers' config, and the makers' names for the weights."""

import re
from typing import Any

from triptych_contract.errors import TriptychError, quote
from triptych_export.weights import WeightFiles

MODEL_TYPE = "deepseek_ocr2"
_ARCHITECTURE = "DeepseekOCR2ForCausalLM"
_SAM = "model.sam_model."
_FLOW = "model.qwen2_model.model.model."
# The makers' config has neither; their code does.
_FLOW_KV_HEADS = 2
_FLOW_ROPE_BASE = 1e6
_RENAMES = {
    r"vision_tower\.sam_encoder\.layers\.(\d+)\.layer_norm": r"sam_model.blocks.\1.norm",
    r"vision_tower\.sam_encoder\.layers": "sam_model.blocks",
    r"vision_tower\.sam_encoder\.patch_embed\.projection": "sam_model.patch_embed.proj",
    r"vision_tower\.sam_encoder\.neck\.conv1": "sam_model.neck.0",
    r"vision_tower\.sam_encoder\.neck\.layer_norm1": "sam_model.neck.1",
    r"vision_tower\.sam_encoder\.neck\.conv2": "sam_model.neck.2",
    r"vision_tower\.sam_encoder\.neck\.layer_norm2": "sam_model.neck.3",
    r"vision_tower\.sam_encoder\.proj\.conv1": "sam_model.net_2",
    r"vision_tower\.sam_encoder\.proj\.conv2": "sam_model.net_3",
    r"vision_tower\.sam_encoder": "sam_model",
    r"vision_tower\.vision_encoder": "qwen2_model.model.model",
    r"vision_tower\.(query_\d+)_resolution": r"qwen2_model.\1",
    "multi_modal_projector": "projector.layers",
    "view_separator": "view_seperator",
    r"language_model\.": "",
}


def is_deepseek_ocr2(values: dict[str, Any]) -> bool:
    """The makers' `model_type` is shared with other models."""
    names = values.get("architectures")
    return values.get("model_type") == MODEL_TYPE or (
        isinstance(names, list) and _ARCHITECTURE in names
    )


def makers_name(key: str) -> str:
    for pattern, name in _RENAMES.items():
        key = re.sub(rf"^model\.{pattern}", f"model.{name}", key)
    return key


def expert_names(stacked: str, expert: int) -> list[str]:
    """Of one expert's matrices in a key that ends `experts.gate_up_proj` or `experts.down_proj`."""
    base, _, matrices = stacked.rpartition(".")
    return [f"{base}.{expert}.{name}_proj.weight" for name in matrices.split("_")[:-1]]


def use_makers_names(files: WeightFiles) -> None:
    for key, entry in list(files.entries.items()):
        name = makers_name(key)
        files.rename(key, name)
        if re.search(r"\.experts\.(gate_up|down)_proj$", name) and len(entry.shape) == 3:
            files.unstack(name, [expert_names(name, n) for n in range(entry.shape[0])])


def text_values(values: dict[str, Any]) -> dict[str, Any]:
    """The decoder's part of either config, once it is known to be a decoder that we have."""
    text = values.get("text_config") or values.get("language_config") or values
    if not isinstance(text, dict):
        raise TriptychError(f"the config's language model cannot be {quote(text)}")
    for key, usual in (
        ("use_mla", False),
        ("topk_method", "greedy"),
        ("scoring_func", "softmax"),
        ("norm_topk_prob", False),
        ("hidden_act", "silu"),
        ("moe_layer_freq", 1),
    ):
        if text.get(key) not in (None, usual):
            raise TriptychError(f"DeepSeek-OCR-2 with {key} {quote(text[key])} is not implemented")
    left_out = ("model_type", "architectures", "auto_map", "torch_dtype", "vision_config")
    return {key: value for key, value in text.items() if key not in left_out}


def whole_config(values: dict[str, Any], files: WeightFiles) -> Any:
    """A `DeepseekOcr2Config`. The makers' file has wrong sizes, so the weights decide."""
    import transformers

    text = text_values(values)
    vision = values.get("vision_config") or {}
    try:
        if not text.get("mlp_layer_types"):
            dense = text.get("first_k_dense_replace", 0)
            count = text["num_hidden_layers"]
            text["mlp_layer_types"] = ["dense" if n < dense else "sparse" for n in range(count)]
        if not vision.get("encoder_config"):
            vision = {"sam_config": _sam(files), "encoder_config": _flow(files)}
        return transformers.DeepseekOcr2Config(vision_config=vision, text_config=text)
    except KeyError as error:
        raise TriptychError(f"the checkpoint is missing {error.args[0]}") from error
    except Exception as error:  # transformers has no one base class for its failures.
        raise TriptychError(f"the config does not describe a DeepSeek-OCR-2: {error}") from error


def _count(files: WeightFiles, prefix: str) -> int:
    return len(
        {key[len(prefix) :].split(".")[0] for key in files.entries if key.startswith(prefix)}
    )


def _sam(files: WeightFiles) -> dict[str, Any]:
    def shape(key: str) -> tuple[int, ...]:
        return files.entries[_SAM + key].shape

    (_, side, _, width) = shape("pos_embed")
    patch = shape("patch_embed.proj.weight")[-1]
    tables = [shape(f"blocks.{n}.attn.rel_pos_h") for n in range(_count(files, f"{_SAM}blocks."))]
    spans = [(rows + 1) // 2 for rows, _ in tables]
    return {
        "image_size": side * patch,
        "patch_size": patch,
        "hidden_size": width,
        "num_hidden_layers": len(tables),
        "num_attention_heads": width // tables[0][1],
        "mlp_dim": shape("blocks.0.mlp.lin1.weight")[0],
        "window_size": min(spans),
        "global_attn_indexes": [n for n, span in enumerate(spans) if span == side],
        "output_channels": shape("neck.0.weight")[0],
        "downsample_channels": [shape(f"net_{n}.weight")[0] for n in (2, 3)],
    }


def _flow(files: WeightFiles) -> dict[str, Any]:
    keys, width = files.entries[f"{_FLOW}layers.0.self_attn.k_proj.weight"].shape
    return {
        "hidden_size": width,
        "intermediate_size": files.entries[f"{_FLOW}layers.0.mlp.up_proj.weight"].shape[0],
        "num_hidden_layers": _count(files, f"{_FLOW}layers."),
        "num_attention_heads": width * _FLOW_KV_HEADS // keys,
        "num_key_value_heads": _FLOW_KV_HEADS,
        "rope_parameters": {"rope_type": "default", "rope_theta": _FLOW_ROPE_BASE},
    }
