"""The gate's own side: an export's graphs, driven as the server drives them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from triptych_backend.arrays import Floats
from triptych_backend.media.images import to_pixel_values
from triptych_backend.media.pages import to_page
from triptych_backend.runtime import loading
from triptych_backend.runtime.device import loading as device_loading
from triptych_backend.runtime.device.hardware import gpu_name
from triptych_backend.runtime.matching import MatchingNetworks
from triptych_backend.runtime.protocol import GREEDY, Decoder, Encoder, Graph, GridGraph, Segment
from triptych_backend.stages.page_encoder import PageEncoder
from triptych_contract import layout
from triptych_contract.manifest import Manifest, VisionSpec
from triptych_contract.settings import Settings
from triptych_export.engines.simulation import SimulatedEngine
from triptych_export.progress import track

_CHUNK_ROWS = 256
_DECODED_ROWS = 8
_CPU_SLOTS = 3


def _simulated(manifest: Manifest) -> bool:
    return manifest.runtime == "tensorrt" and not gpu_name()


def _settings(manifest: Manifest) -> Settings:
    """On a GPU the export's own, which also shows that its cache and CUDA graphs fit."""
    stored = replace(Settings().changed(manifest.settings), remote_ranks=0)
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
        if role in layout.stages(manifest)
    ]


def image_rows(repository: Path, manifest: Manifest, images: Sequence[Image]) -> list[Floats]:
    """Each picture as the language model receives it."""
    vision, settings = manifest.vision, _settings(manifest)
    assert vision
    if not (tiling := vision.tiling):
        batches = through(image_graphs(repository, manifest), images, vision)
        return [rows for batch in batches for rows in batch]
    load: Callable[[Sequence[str], Sequence[int]], Graph]
    load = partial(loading.load_chain, repository, manifest, settings=settings)
    if _simulated(manifest):
        load = partial(
            device_loading.load_chain,
            repository,
            manifest,
            settings=settings,
            open_engine=SimulatedEngine,
        )
    encoder = PageEncoder(load, vision)
    project = loading.load_stage_graphs(repository, manifest, layout.PROJECTION, settings)
    return [
        project(queries[None])[0]
        for group in track(in_groups(images), "Running the exported vision encoder")
        for queries in encoder([to_page(one, vision.pixels, tiling) for one in group])
    ]


def in_groups(images: Sequence[Image]) -> list[list[Image]]:
    """One alone and the rest together, since batches take other kernels."""
    starts = range(1, len(images), layout.MAX_BATCH_IMAGES)
    return [list(images[a:b]) for a, b in pairwise([0, *starts, len(images)])]


def through(
    graphs: Sequence[Graph], images: Sequence[Image], vision: VisionSpec
) -> Iterator[Floats]:
    for group in track(in_groups(images), "Running the exported vision encoder"):
        batch = np.stack([to_pixel_values(one, vision.pixels) for one in group])
        for graph in graphs:
            batch = graph(batch)
        yield batch


def matching_networks(repository: Path, manifest: Manifest) -> MatchingNetworks:
    def load(graph: str) -> GridGraph:
        arguments = repository, manifest, graph, _settings(manifest)
        if _simulated(manifest):
            return device_loading.load_grid_graph(*arguments, SimulatedEngine)
        return loading.load_grid_graph(*arguments)

    assert manifest.vision
    return MatchingNetworks(load, manifest.vision.rows_per_image)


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

    def read(
        self, ids: list[int], image_rows: Floats | None = None, num_source: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Hidden states and logits, as the server would get them: in chunks, then row by row.

        The first `num_source` ids go to the encoder, and have no logits.
        """
        hidden, logits = [], []
        for segment in self._segments(0, ids, image_rows, num_source):
            count = len(segment) if segment.start or not num_source else 0
            (output,) = self._decoder.run([replace(segment, num_logits=count)])
            hidden.append(_or_nan(output.hidden, len(segment), self._spec.width))
            logits.append(_or_nan(output.logits, count, self._spec.vocab_size))
        self._decoder.release(0)
        return torch.cat(hidden), torch.cat(logits)

    def read_together(
        self, prompts: Sequence[list[int]], num_sources: Sequence[int] = ()
    ) -> list[Tensor]:
        """Each prompt's hidden states, from steps that they all share."""
        cuts = num_sources or [0] * len(prompts)
        plans = [self._segments(slot, ids, None, cuts[slot]) for slot, ids in enumerate(prompts)]
        hidden: list[list[Tensor]] = [[] for _ in prompts]
        while step := [plan.pop(0) for plan in plans if plan]:
            for segment, output in zip(step, self._decoder.run(step), strict=True):
                hidden[segment.slot].append(_or_nan(output.hidden, len(segment), self._spec.width))
        for slot in range(len(prompts)):
            self._decoder.release(slot)
        return list(map(torch.cat, hidden))

    def greedy(self, prompt: list[int], count: int, num_source: int = 0) -> list[int]:
        tokens: list[int] = []
        *earlier, segment = self._segments(0, prompt, None, num_source)
        for one in earlier:
            self._decoder.run([one])
        for position in range(len(prompt), len(prompt) + count):
            continues = len(tokens) + 1 < count
            (output,) = self._decoder.run([replace(segment, pick=GREEDY, continues=continues)])
            tokens.append(max(0, output.token or 0))
            segment = Segment(0, position, tokens[-1:])
        self._decoder.release(0)
        return tokens

    def _segments(
        self, slot: int, ids: list[int], image_rows: Floats | None, num_source: int
    ) -> list[Segment]:
        skip = 0 if image_rows is None else len(image_rows)
        first = skip + num_source if num_source else 0
        tail = max(1, skip, first, skip + len(ids) - _DECODED_ROWS)
        starts = sorted({0, *range(first, tail, self._chunk), *range(tail, skip + len(ids))})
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
