"""An export's pooler: the checkpoint's own, with the command line's changes."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from triptych_backend.arrays import Floats
from triptych_contract.errors import TriptychError, quote
from triptych_contract.pooler import POOLINGS, TOKEN_POOLINGS, Head, PoolerSpec
from triptych_export.checkpoint import Checkpoint, open_checkpoint
from triptych_export.poolers.classifier import dense_head, head_task, read_linear_head
from triptych_export.poolers.sentence_folder import read_modules


@dataclass(frozen=True)
class PoolerOptions:
    pooling: str | None = None
    logit_bias: float | None = None
    matryoshka: bool = False
    head: str | None = None
    head_dtype: str = "fp32"

    def check(self) -> None:
        if self.pooling not in (None, *POOLINGS):
            raise TriptychError(
                f"--pooling {quote(self.pooling)} is not available; "
                f"choose from {', '.join(POOLINGS)}"
            )
        if self.head_dtype not in ("fp32", "model"):
            raise TriptychError(f"--head-dtype takes fp32 or model, not {quote(self.head_dtype)}")
        if not math.isfinite(np.float32(self.logit_bias or 0)):
            raise TriptychError(f"--logit-bias must be finite, not {self.logit_bias}")


@dataclass(frozen=True)
class Body:
    """What the network itself decides. `head` is one that runs inside it."""

    width: int
    pooling: str
    head: Head | None = None
    max_tokens: int | None = None


@dataclass(frozen=True)
class Pooler:
    pooling: str
    spec: PoolerSpec
    weights: dict[str, Floats]

    def write(self, path: Path) -> None:
        if self.weights:
            path.write_bytes(save({k: np.ascontiguousarray(v) for k, v in self.weights.items()}))


def read_pooler(checkpoint: Checkpoint, body: Body, options: PoolerOptions) -> Pooler:
    modules = read_modules(checkpoint)
    config = checkpoint.json("config.json")
    sentence = checkpoint.json("config_sentence_transformers.json")
    head = body.head
    weights = modules.weights
    if options.head or (head_task(config) and not head):
        head, more = read_linear_head(open_checkpoint(options.head) if options.head else checkpoint)
        weights |= more
    elif sentence.get("model_type") == "CrossEncoder" and not head:
        head, modules.projector = dense_head(checkpoint, modules.projector), []
    if head:
        head = replace(head, logit_bias=options.logit_bias or 0.0, dtype=options.head_dtype)
    elif options.logit_bias is not None:
        raise TriptychError(f"--logit-bias needs a classifier, and {checkpoint.source} has none")

    pooling = options.pooling or modules.pooling or body.pooling
    if head and not head.layer and head.task == "classify" and pooling != body.pooling:
        raise TriptychError(
            f"the head of {checkpoint.source} pools for itself, so --pooling cannot be {pooling}"
        )
    pooled = body.width * len(pooling.split("+"))
    for layers in (modules.projector, head.layers if head else []):
        for layer, width in zip(layers, [pooled, *(one.out_width for one in layers)], strict=False):
            if layer.in_width != width:
                raise TriptychError(
                    f"the {layer.name.partition('.')[0]} takes {layer.in_width} values, and with "
                    f"pooling {pooling} {checkpoint.source} gives it {width}"
                )

    prompts = {name: text or "" for name, text in (sentence.get("prompts") or {}).items()}
    dimensions = None if pooling in TOKEN_POOLINGS else _count(sentence, "truncate_dim")
    cuts = config.get("matryoshka_dimensions") or []
    if not all(type(n) is int for n in cuts) or not all(type(p) is str for p in prompts.values()):
        raise TriptychError(f"{checkpoint.source} has malformed prompts or matryoshka_dimensions")
    matryoshka = options.matryoshka or config.get("is_matryoshka") or cuts or dimensions
    own_limit = _count(checkpoint.json("sentence_bert_config.json"), "max_seq_length")
    spec = PoolerSpec(
        normalize=modules.normalize,
        projector=modules.projector,
        matryoshka=cuts if matryoshka else None,
        dimensions=dimensions,
        prompts=prompts,
        default_prompt=sentence.get("default_prompt_name"),
        include_prompt=modules.include_prompt,
        max_tokens=own_limit or body.max_tokens,
        head=head,
        compares=_was_trained_to_compare(checkpoint),
    )
    return Pooler(pooling, spec, weights)


def _was_trained_to_compare(checkpoint: Checkpoint) -> bool:
    config = checkpoint.json("config.json")
    if checkpoint.modules() or config.get("is_matryoshka") or config.get("matryoshka_dimensions"):
        return True
    return config.get("model_type") == "dpr"


def _count(values: dict[str, Any], key: str) -> int | None:
    value = values.get(key)
    if value is not None and (type(value) is not int or value < 1):
        raise TriptychError(f"the checkpoint's {key} cannot be {quote(value)}")
    return value
