"""The registry of the language models that generate. docs/families.md says how to add one.

It imports no model file, so a client can name the families without loading torch.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from triptych_contract.runtimes import ONNX_RUNTIME, RUNTIMES, TORCH, RuntimeSpec


class Task(Enum):
    """What a family's own network is used for. Any other checkpoint is served as an encoder."""

    # Checkpoints with a vocabulary head write text. Their hidden states also give embeddings.
    GENERATE = auto()
    # Checkpoints with a classifier's head, and sentence-transformers folders, run in it as well.
    CLASSIFY = auto()


EVERY_RUNTIME = tuple(RUNTIMES.values())
# TensorRT's decoder has no sliding window.
WITH_WINDOWS = (ONNX_RUNTIME, TORCH)


@dataclass(frozen=True, kw_only=True)
class Entry:
    # As a checkpoint's config.json has it.
    model_type: str
    # The module of `triptych_models.families` whose `FAMILY` defines it.
    model_file: str
    runtimes: Collection[RuntimeSpec]
    tasks: Collection[Task] = (Task.GENERATE,)


LANGUAGE_FAMILIES = [
    Entry(
        model_type="gpt2",
        model_file="gpt2",
        runtimes=EVERY_RUNTIME,
        tasks=(Task.GENERATE, Task.CLASSIFY),
    ),
    Entry(model_type="opt", model_file="opt", runtimes=EVERY_RUNTIME),
    Entry(model_type="llama", model_file="llama", runtimes=EVERY_RUNTIME),
    Entry(model_type="qwen2", model_file="qwen2", runtimes=EVERY_RUNTIME),
    Entry(model_type="qwen3", model_file="qwen3", runtimes=WITH_WINDOWS),
    Entry(model_type="mistral", model_file="mistral", runtimes=WITH_WINDOWS),
    Entry(model_type="gemma3_text", model_file="gemma3", runtimes=WITH_WINDOWS),
    Entry(model_type="t5", model_file="t5", runtimes=EVERY_RUNTIME),
]


def find_entry(model_type: object) -> Entry | None:
    """`model_type` comes from a config.json, so it may be anything."""
    for entry in LANGUAGE_FAMILIES:
        if entry.model_type == model_type:
            return entry
    return None


def those_that_generate() -> str:
    """For an error's message."""
    model_types = [entry.model_type for entry in LANGUAGE_FAMILIES if Task.GENERATE in entry.tasks]
    return f"these generate: {', '.join(model_types)}"
