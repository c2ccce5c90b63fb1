"""The gate's own side: an export's graphs, driven as the server drives them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from triptych_backend.arrays import Floats
from triptych_backend.runtime import loading
from triptych_backend.runtime.device import loading as device_loading
from triptych_backend.runtime.device.hardware import gpu_name
from triptych_backend.runtime.protocol import GREEDY, Decoder, Encoder, Graph, Segment
from triptych_contract import layout
from triptych_contract.manifest import Manifest
from triptych_contract.settings import Settings
from triptych_export.engines.simulation import SimulatedEngine

_CHUNK_ROWS = 256
_DECODED_ROWS = 8
_CPU_SLOTS = 3


def _simulated(manifest: Manifest) -> bool:
    return manifest.runtime == "tensorrt" and not gpu_name()


def _settings(manifest: Manifest) -> Settings:
    """On a GPU the export's own, which also shows that its cache and CUDA graphs fit."""
    stored = Settings().changed(manifest.settings)
    if manifest.runtime != "onnxruntime" and gpu_name():
        return stored
    return replace(stored, max_batch_sequences=min(stored.max_batch_sequences, _CPU_SLOTS))


def image_graphs(repository: Path, manifest: Manifest) -> list[Graph]:
    settings = _settings(manifest)
    return [
        device_loading.load_graphs(repository, manifest, role, settings, SimulatedEngine)
        if _simulated(manifest)
        else loading.load_stage_graphs(repository, manifest, role, settings)
        for role in (layout.VISION_ENCODER, layout.PROJECTION)
    ]


def encoder(repository: Path, manifest: Manifest) -> Encoder:
    settings = Settings().changed(manifest.settings)
    if _simulated(manifest):
        return device_loading.load_encoder(repository, manifest, settings, SimulatedEngine)
    return loading.load_encoder(repository, manifest, settings)


class LanguageRunner:
    def __init__(self, repository: Path, manifest: Manifest) -> None:
        settings = _settings(manifest)
        self._spec = manifest.language
        self._chunk = min(_CHUNK_ROWS, settings.max_batch_tokens)
        self.num_slots = settings.max_batch_sequences
        self._decoder: Decoder = (
            device_loading.load_decoder(repository, manifest, settings, SimulatedEngine)
            if _simulated(manifest)
            else loading.load_decoder(repository, manifest, settings)
        )

    def read(self, ids: list[int], image_rows: Floats | None = None) -> tuple[Tensor, Tensor]:
        """Hidden states and logits, as the server would get them: in chunks, then row by row."""
        hidden, logits = [], []
        for segment in self._segments(0, ids, image_rows):
            (output,) = self._decoder.run([replace(segment, num_logits=len(segment))])
            hidden.append(_or_nan(output.hidden, len(segment), self._spec.width))
            logits.append(_or_nan(output.logits, len(segment), self._spec.vocab_size))
        self._decoder.release(0)
        return torch.cat(hidden), torch.cat(logits)

    def read_together(self, prompts: Sequence[list[int]]) -> list[Tensor]:
        """Each prompt's hidden states, from steps that they all share."""
        plans = [self._segments(slot, ids, None) for slot, ids in enumerate(prompts)]
        hidden: list[list[Tensor]] = [[] for _ in prompts]
        while step := [plan.pop(0) for plan in plans if plan]:
            for segment, output in zip(step, self._decoder.run(step), strict=True):
                hidden[segment.slot].append(_or_nan(output.hidden, len(segment), self._spec.width))
        for slot in range(len(prompts)):
            self._decoder.release(slot)
        return list(map(torch.cat, hidden))

    def greedy(self, prompt: list[int], count: int) -> list[int]:
        tokens: list[int] = []
        *earlier, segment = self._segments(0, prompt, None)
        for one in earlier:
            self._decoder.run([one])
        for position in range(len(prompt), len(prompt) + count):
            continues = len(tokens) + 1 < count
            (output,) = self._decoder.run([replace(segment, pick=GREEDY, continues=continues)])
            tokens.append(max(0, output.token or 0))
            segment = Segment(0, position, tokens[-1:])
        self._decoder.release(0)
        return tokens

    def _segments(self, slot: int, ids: list[int], image_rows: Floats | None) -> list[Segment]:
        skip = 0 if image_rows is None else len(image_rows)
        tail = max(1, skip, skip + len(ids) - _DECODED_ROWS)
        starts = [*range(0, tail, self._chunk), *range(tail, skip + len(ids))]
        return [
            Segment(
                slot,
                start,
                ids[max(0, start - skip) : max(0, end - skip)],
                image_rows[start:end] if image_rows is not None and start < skip else None,
                keep_hidden=True,
            )
            for start, end in zip(starts, [*starts[1:], skip + len(ids)], strict=True)
        ]


def _or_nan(rows: Floats | None, count: int, width: int) -> Tensor:
    """A runtime need not give rows that came out as NaN or infinity."""
    return torch.from_numpy(np.full((count, width), np.nan, np.float32) if rows is None else rows)
