"""The families of language models that generate, and the networks that an export can store."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import nn

from triptych_contract.runtimes import ONNX_RUNTIME, RUNTIMES, TORCH, RuntimeSpec
from triptych_models.families import (
    flow,
    gemma3,
    gpt2,
    llama,
    matching,
    mistral,
    opt,
    qformer,
    qwen2,
    qwen3,
    sam,
    t5,
    vit,
)
from triptych_models.family import LanguageFamily


class Task(Enum):
    """What a family's own network is used for. Any other checkpoint is served as an encoder."""

    # Checkpoints with a vocabulary head write text. Their hidden states also give embeddings.
    GENERATE = auto()
    # Checkpoints with a classifier's head, and sentence-transformers folders, run in it as well.
    CLASSIFY = auto()


@dataclass(frozen=True)
class Entry:
    family: LanguageFamily[Any]
    tasks: Collection[Task]
    runtimes: Collection[RuntimeSpec]


EVERY_RUNTIME = tuple(RUNTIMES.values())
# TensorRT's decoder has no sliding window.
WITH_WINDOWS = (ONNX_RUNTIME, TORCH)

LANGUAGE_MODELS = [
    Entry(gpt2.FAMILY, tasks=[Task.GENERATE, Task.CLASSIFY], runtimes=EVERY_RUNTIME),
    Entry(opt.FAMILY, tasks=[Task.GENERATE], runtimes=EVERY_RUNTIME),
    Entry(llama.FAMILY, tasks=[Task.GENERATE], runtimes=EVERY_RUNTIME),
    Entry(qwen2.FAMILY, tasks=[Task.GENERATE], runtimes=EVERY_RUNTIME),
    Entry(qwen3.FAMILY, tasks=[Task.GENERATE], runtimes=WITH_WINDOWS),
    Entry(mistral.FAMILY, tasks=[Task.GENERATE], runtimes=WITH_WINDOWS),
    Entry(gemma3.FAMILY, tasks=[Task.GENERATE], runtimes=WITH_WINDOWS),
    Entry(t5.FAMILY, tasks=[Task.GENERATE], runtimes=EVERY_RUNTIME),
]

# The networks that are no part of a language model, each with its config class.
_OTHER_NETWORKS: list[tuple[Callable[..., nn.Module], type]] = [
    (flow.Flow, flow.FlowConfig),
    (matching.ImageBranch, matching.MatchingConfig),
    (matching.Matcher, matching.MatchingConfig),
    (matching.TextBranch, matching.MatchingConfig),
    (qformer.QFormer, qformer.QFormerConfig),
    (sam.Sam, sam.SamConfig),
    (vit.Vit, vit.VitConfig),
]


def find_language_model(model_type: object) -> Entry | None:
    """`model_type` comes from a config.json, so it may be anything."""
    for entry in LANGUAGE_MODELS:
        if entry.family.model_type == model_type:
            return entry
    return None


def model_types_that_generate() -> list[str]:
    return [entry.family.model_type for entry in LANGUAGE_MODELS if Task.GENERATE in entry.tasks]


def stored_network(name: str) -> tuple[Callable[..., nn.Module], type]:
    """The module class that the torch runtime stored under this name, and its config class."""
    networks = list(_OTHER_NETWORKS)
    for entry in LANGUAGE_MODELS:
        family = entry.family
        networks.append((family.network, family.config_class))
        if family.source_encoder:
            networks.append((family.source_encoder.network, family.config_class))
    for network, config_class in networks:
        if network.__name__ == name:
            return network, config_class
    raise KeyError(name)
