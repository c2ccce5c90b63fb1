"""Judging what users get: the export's pooler, applied to our outputs and to the reference's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from triptych_backend.pooling.heads import Finish, Heads
from triptych_backend.pooling.methods import Pooling
from triptych_contract.manifest import (
    EncoderManifest,
    Manifest,
    Measurement,
)
from triptych_contract.quantization import GateLimits
from triptych_export.gate import compare

# `hidden`, and `logits` if the head is inside the network: for each item, its rows.
Outputs = Mapping[str, Sequence[Tensor]]


def pooled_measurements(
    repository: Path, manifest: Manifest, ours: Outputs, theirs: Outputs, limits: GateLimits
) -> list[Measurement]:
    spec = manifest.pooler
    head = manifest.pooler.head
    in_fp32 = replace(spec, head=head and replace(head, dtype="fp32"))
    sides = [
        (ours, Heads.load(repository, manifest)),
        (theirs, Heads.load(repository, replace(manifest, pooler=in_fp32))),
    ]

    def finished(output: str, method: str, finish: Finish) -> list[list[Tensor]]:
        pool = Pooling(method)
        return [
            [
                torch.from_numpy(heads(pool(torch.atleast_2d(rows).numpy(), ()), finish))
                for rows in outputs[output]
            ]
            for outputs, heads in sides
        ]

    found = []
    if isinstance(manifest, EncoderManifest) and (manifest.encoder.has_states or not head):
        vectors = finished("hidden", manifest.pooling, Finish())
        found.append(compare.relative_error("embeddings", vectors[0], vectors[1], limits))
    if head:
        # Each row of a language model is the last of some text, so all are judged.
        every_row = not head.layer or head.task == "token_classify" or manifest.pooling == "last"
        method = "all" if every_row else manifest.pooling
        classes = finished("hidden" if head.layer else "logits", method, Finish(classify=True))
        found += compare.classes(torch.cat(classes[0]), torch.cat(classes[1]), limits)
    return found
