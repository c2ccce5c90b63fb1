"""An encoder and a decoder on ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from triptych_backend.arrays import Tensors
from triptych_backend.runtime import grids
from triptych_backend.runtime.onnx_decoder import OnnxDecoder, segment_output
from triptych_backend.runtime.protocol import GridGraph, Segment, SegmentOutput
from triptych_contract.grid_shapes import into_grids
from triptych_contract.manifest import LanguageSpec
from triptych_contract.settings import Settings


class OnnxSourceDecoder(OnnxDecoder):
    _cache_outputs = ("updated_cache", "same_cache")

    def __init__(
        self, path: Path, encoder: GridGraph, spec: LanguageSpec, settings: Settings
    ) -> None:
        super().__init__(path, spec, settings)
        self._encoder = encoder
        self._spec = spec
        self._source_lengths = np.zeros(settings.max_batch_sequences, np.int32)

    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        sources = [one for one in segments if not one.start]
        by_slot: dict[int, SegmentOutput] = {}
        for group in into_grids(list(map(len, sources))):
            by_slot |= self._read([sources[index] for index in group])
        if rest := [one for one in segments if one.start]:
            for one in rest:
                if one.fork:
                    self._source_lengths[one.slot] = self._source_lengths[one.fork[0]]
            by_slot |= dict(zip([one.slot for one in rest], super().run(rest), strict=True))
        return [by_slot[one.slot] for one in segments]

    def _read(self, sources: Sequence[Segment]) -> dict[int, SegmentOutput]:
        spec, lengths = self._spec, list(map(len, sources))
        embeds = np.zeros((len(sources), max(lengths), spec.width), np.float32)
        for line, one in zip(embeds, sources, strict=True):
            line[: len(one)] = self._embeds(one)
        hidden, made = self._encoder({"embeds": embeds, **grids.source_inputs(lengths)})
        outputs = {}
        for index, (one, count) in enumerate(zip(sources, lengths, strict=True)):
            rows = made[index, :count].reshape(count, -1, spec.heads, spec.head_size)
            self._cache.lengths[one.slot] = self._source_lengths[one.slot] = count
            place = self._cache.tensors[:, one.slot, :, :count, : spec.head_size]
            place[:] = rows.transpose(1, 2, 0, 3)
            outputs[one.slot] = segment_output(one, hidden[index, :count], hidden[:0])
        return outputs

    def _completed(self, feeds: Tensors, first_slot: int) -> Tensors:
        positions = feeds.pop("positions").astype(np.int32)[feeds["cell_rows"]]
        lengths = self._source_lengths[first_slot:][: len(positions)]
        return feeds | grids.decoder_inputs(positions, int(feeds["longest"]), lengths)
