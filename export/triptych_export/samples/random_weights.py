"""Checkpoints of real sizes with random weights, for timing where the real ones cannot be had."""

import dataclasses
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn

from triptych_export.bridge.stored import save_bridge
from triptych_export.checkpoint import open_checkpoint
from triptych_export.progress import track
from triptych_models import gpt2, vit
from triptych_models.qformer import Projection, QFormer, QFormerConfig
from triptych_models.weight_map import WeightMap

VIT_G = vit.VitConfig(224, 14, 1408, 39, 16, 6144, layer_norm_eps=1e-6)
# OPT-2.7B's sizes and work, in GPT-2's layout.
OPT_2_7B = gpt2.Gpt2Config(50304, 2048, 2560, 32, 32, activation_function="relu")
_TENSORS_PER_SHARD = 48
_END = "<|endoftext|>"


def save_language_model(folder: Path, config: gpt2.Gpt2Config) -> Path:
    with torch.device("meta"):
        module = gpt2.Gpt2(config)
    _save_weights(folder, module, gpt2.weight_map(config, ["transformer."]))
    end = config.vocab_size - 1
    ids = {"bos_token_id": end, "eos_token_id": end}
    _save_json(folder / "config.json", {"model_type": "gpt2", **dataclasses.asdict(config), **ids})
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"w{index}" for index in range(end - len(letters))), _END]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def save_blip2(
    folder: Path, tower: vit.VitConfig, queries: QFormerConfig, language: gpt2.Gpt2Config
) -> Path:
    """Returns the bridge, which is a SOURCE."""
    with torch.device("meta"):
        module = vit.Vit(tower)
    _save_weights(folder / "vit", module, vit.weight_map(tower, []))
    _save_json(folder / "vit/config.json", {"model_type": "vit", **dataclasses.asdict(tower)})
    size = {"height": tower.image_size, "width": tower.image_size}
    _save_json(folder / "vit/preprocessor_config.json", {"size": size})
    save_language_model(folder / "language", language)
    trained = QFormer(queries), Projection(queries, language.n_embd)
    nn.init.normal_(trained[0].queries.weight)
    frozen = open_checkpoint(str(folder / "vit")), open_checkpoint(str(folder / "language"))
    (folder / "bridge").mkdir()
    save_bridge(folder / "bridge", trained, frozen, {})
    return folder / "bridge"


def _save_weights(folder: Path, module: nn.Module, weight_map: WeightMap) -> None:
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    shapes = {
        stored.key: module.get_parameter(name).shape[:: -1 if stored.transposed else 1]
        for name, stored in weight_map.parameters.items()
    }
    keys, places = list(shapes), {}
    for first in track(range(0, len(keys), _TENSORS_PER_SHARD), "Drawing random weights"):
        shard = {}
        for key in keys[first : first + _TENSORS_PER_SHARD]:
            is_scale = len(shapes[key]) == 1 and key.endswith("weight")
            shard[key] = torch.empty(shapes[key]).normal_(float(is_scale), 0.02).half()
            places[key] = f"model-{first}.safetensors"
        save_file(shard, folder / f"model-{first}.safetensors", {"format": "pt"})
    _save_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})


def _save_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values))
