"""A classifier's task, labels and activation; and its weights, where it is one linear layer."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from triptych_backend.arrays import Floats
from triptych_contract.errors import TriptychError
from triptych_contract.language_families import Task, find_entry
from triptych_contract.pooler import Dense, Head
from triptych_export.checkpoint import Checkpoint
from triptych_export.poolers.sentence_folder import activation_named
from triptych_export.weights import WeightFiles

HEAD_KEYS = r"(score|classifier)\.(weight|bias)"
_ANY_HEAD = r"(score|classifier|classification_head)\."
_TASKS = {"ForSequenceClassification": "classify", "ForTokenClassification": "token_classify"}


def head_task(config: dict[str, Any]) -> str | None:
    names = config.get("architectures") or []
    return next((t for n in names for end, t in _TASKS.items() if str(n).endswith(end)), None)


def infer_task(config: dict[str, Any], unread: Collection[str]) -> str | None:
    """For a checkpoint that holds a classifier's weights and does not name a class of that kind."""
    names = " ".join(map(str, config.get("architectures") or []))
    if "MultipleChoice" in names or not any(re.match(_ANY_HEAD, key) for key in unread):
        return None
    tags = any(str(label).startswith("B-") for label in (config.get("id2label") or {}).values())
    return "token_classify" if tags or "Token" in names else "classify"


def dense_head(checkpoint: Checkpoint, layers: Sequence[Dense]) -> Head:
    """A sentence-transformers cross-encoder may score with Dense modules after its pooling."""
    if not layers:
        raise TriptychError(f"{checkpoint.source} is a CrossEncoder, and has no head that we read")
    count = layers[-1].out_width
    activation = _activation(checkpoint, {}, count)
    labels = [f"LABEL_{index}" for index in range(count)]
    return Head("classify", labels, activation, layer=layers[-1], before=list(layers[:-1]))


def describe_head(checkpoint: Checkpoint, task: str, count: int) -> Head:
    config = checkpoint.json("config.json")
    names = config.get("id2label") or {}
    if names and set(names) != set(map(str, range(count))):
        raise TriptychError(
            f"{checkpoint.source}: id2label does not name the head's {count} classes"
        )
    labels = [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]
    return Head(task, labels, _activation(checkpoint, config, count))


def _activation(checkpoint: Checkpoint, config: dict[str, Any], count: int) -> str:
    by_count = "sigmoid" if count == 1 else "softmax"
    by_problem = {
        "regression": "identity",
        "multi_label_classification": "sigmoid",
        "single_label_classification": by_count,
    }
    if config.get("problem_type") in by_problem:
        return by_problem[config["problem_type"]]
    named = (
        checkpoint.json("config_sentence_transformers.json").get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return activation_named(named, checkpoint.source) if named else by_count


def read_linear_head(checkpoint: Checkpoint) -> tuple[Head, dict[str, Floats]]:
    """From a GPT-2 classifier, or a folder that holds a config and nothing but such a head."""
    config = checkpoint.json("config.json")
    files = WeightFiles.in_folder(checkpoint.with_weights())
    keys = {key.rpartition(".")[2]: key for key in files.entries if re.fullmatch(HEAD_KEYS, key)}
    entry = find_entry(config.get("model_type"))
    in_own_network = entry is not None and Task.CLASSIFY in entry.tasks
    alone = in_own_network or len(keys) == len(files.entries)
    if "weight" not in keys or len(files.entries[keys["weight"]].shape) != 2 or not alone:
        raise TriptychError(
            f"{checkpoint.source} is not a head: that is one linear layer named score or "
            "classifier, alone or in a GPT-2 classifier. Export any other classifier as it is"
        )
    weights = {f"head.{part}": files.read(key).numpy() for part, key in keys.items()}
    count, width = weights["head.weight"].shape
    if "head.bias" in weights and weights["head.bias"].shape != (count,):
        raise TriptychError(f"{checkpoint.source}: {keys['bias']} does not have {count} values")
    head = describe_head(checkpoint, head_task(config) or "classify", count)
    return replace(head, layer=Dense("head", width, count)), weights
