"""An encoder and a decoder on ONNX Runtime."""

from collections.abc import Sequence

import numpy as np

from triptych_backend.arrays import Tensors
from triptych_backend.runtime import grids
from triptych_backend.runtime.cache_ops import CopySlot
from triptych_backend.runtime.onnx.decoder import Computed, OnnxDecoder
from triptych_backend.runtime.protocol import Export, GridGraph
from triptych_backend.runtime.slots import SequenceSlice
from triptych_contract.grid_shapes import into_grids


class OnnxSourceDecoder(OnnxDecoder):
    _cache_outputs = ("updated_cache", "same_cache")

    def __init__(self, export: Export, encoder: GridGraph) -> None:
        super().__init__(export)
        self._encoder = encoder
        self._spec = export.language_model
        self._source_lengths = np.zeros(export.settings.batching.max_batch_sequences, np.int32)

    def copy(self, op: CopySlot) -> None:
        super().copy(op)
        self._source_lengths[op.target] = self._source_lengths[op.source]

    def _compute(self, sequences: Sequence[SequenceSlice]) -> dict[int, Computed]:
        sources = [one for one in sequences if not one.start]
        by_slot: dict[int, Computed] = {}
        for group in into_grids(list(map(len, sources))):
            by_slot |= self._read([sources[index] for index in group])
        if rest := [one for one in sequences if one.start]:
            by_slot |= super()._compute(rest)
        return by_slot

    def _read(self, sources: Sequence[SequenceSlice]) -> dict[int, Computed]:
        spec, lengths = self._spec, list(map(len, sources))
        embeds = np.zeros((len(sources), max(lengths), spec.width), np.float32)
        for padded, one in zip(embeds, sources, strict=True):
            padded[: len(one)] = self._embeds(one)
        hidden, made = self._encoder({"embeds": embeds, **grids.source_inputs(lengths)})
        outputs = {}
        for index, (one, count) in enumerate(zip(sources, lengths, strict=True)):
            keys_and_values = made[index, :count].reshape(
                count, -1, spec.num_kv_heads, spec.head_size
            )
            self._cache.lengths[one.slot] = self._source_lengths[one.slot] = count
            place = self._cache.tensors[:, one.slot, :, :count, : spec.head_size]
            place[:] = keys_and_values.transpose(1, 2, 0, 3)
            outputs[one.slot] = Computed(hidden=hidden[index, :count], logits=hidden[:0])
        return outputs

    def _completed(self, feeds: Tensors, first_slot: int) -> Tensors:
        positions = feeds.pop("positions").astype(np.int32)[feeds["cell_rows"]]
        lengths = self._source_lengths[first_slot:][: len(positions)]
        return feeds | grids.decoder_inputs(positions, int(feeds["longest"]), lengths)
