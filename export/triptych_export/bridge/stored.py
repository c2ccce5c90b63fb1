"""A trained bridge on disk: bridge.json, bridge.safetensors and a model card."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save

from triptych_export.bridge.description import DESCRIPTION, FORMAT_VERSION, Frozen, read_description
from triptych_export.language_models import LanguageModel
from triptych_export.towers import (
    VisionTower,
    open_language_model,
    open_vision_tower,
)
from triptych_export.weights import Network, WeightFiles, check_weights
from triptych_models.configs import read_config
from triptych_models.families import qformer
from triptych_models.families.qformer import Projection, QFormer

WEIGHTS = "bridge.safetensors"


@dataclass(frozen=True)
class Bridge:
    """A bridge and the two frozen networks that it was trained between."""

    folder: Path
    tower: VisionTower
    qformer: Network[QFormer]
    projection: Network[Projection]
    language_model: LanguageModel


def save_bridge(
    folder: Path,
    trained: tuple[QFormer, Projection],
    frozen: tuple[Frozen, Frozen],
    held_out: dict[str, float],
) -> None:
    """The description goes last: a folder that has it is whole."""
    config = trained[0].config
    maps = (qformer.weight_map(config), qformer.PROJECTION_WEIGHTS)
    tensors = {
        weight_map.parameters[name].key: parameter.detach().half()
        for module, weight_map in zip(trained, maps, strict=True)
        for name, parameter in module.named_parameters()
    }
    vision, language_model = map(dataclasses.asdict, frozen)
    description = {
        "format_version": FORMAT_VERSION,
        "vision": vision,
        "language_model": language_model,
        "qformer": dataclasses.asdict(config),
        "held_out": held_out,
    }
    (folder / WEIGHTS).write_bytes(save(tensors))
    partial = folder / f"{DESCRIPTION}.partial"
    partial.write_text(json.dumps(description, indent=2) + "\n")
    partial.replace(folder / DESCRIPTION)


def open_bridge(folder: Path) -> Bridge:
    description = read_description(folder)
    config = read_config(qformer.QFormerConfig, description.qformer)
    tower = open_vision_tower(description.vision.open(folder))
    language_model = open_language_model(description.language_model.open(folder))
    files = WeightFiles([folder / WEIGHTS])
    width = language_model.network.module.config.n_embd
    with torch.device("meta"):
        queries = Network(QFormer(config), qformer.weight_map(config), files)
        projection = Network(Projection(config, width), qformer.PROJECTION_WEIGHTS, files)
    check_weights(str(folder), [queries, projection])
    return Bridge(
        folder=folder,
        tower=tower,
        qformer=queries,
        projection=projection,
        language_model=language_model,
    )
