"""A step's chunks as the flat arrays that a runtime takes."""

import numpy as np

from triptych_backend.arrays import Floats
from triptych_backend.engine.chunks import Chunk
from triptych_backend.engine.job import Job
from triptych_backend.runtime.batch import IMAGE, ForwardBatch
from triptych_backend.runtime.cache_ops import blocks_for


class BatchBuilder:
    """Keeps the block tables from step to step, since few of them change in any one."""

    def __init__(self, max_sequences: int) -> None:
        self._tables = np.zeros((max_sequences, 1), np.int32)

    def build(self, chunks: list[Chunk[Job]]) -> ForwardBatch:
        token_ids: list[int] = []
        query_starts, starts, seq_indices = [0], [], []
        image_embeds: list[Floats] = []
        for chunk in chunks:
            sequence, start = chunk.sequence, chunk.start
            ids = sequence.token_ids[start : chunk.end]
            if sequence.prompt.images:
                image_embeds += _mark_images(chunk, ids)
            if sequence.table_changed:
                self._update_table(sequence.index, sequence.blocks)
                sequence.table_changed = False
            token_ids += ids
            token_ids += chunk.drafts
            query_starts.append(len(token_ids))
            starts.append(start)
            seq_indices.append(sequence.index)

        bounds, indices = np.array(query_starts, np.int32), np.array(seq_indices, np.int32)
        shifts = np.array(starts, np.int32) - bounds[:-1]
        positions = np.arange(len(token_ids), dtype=np.int32) + shifts.repeat(np.diff(bounds))
        return ForwardBatch(
            token_ids=np.array(token_ids, np.int32),
            positions=positions,
            query_starts=bounds,
            seq_indices=indices,
            block_tables=self._tables[indices, : blocks_for(int(positions.max()) + 1)],
            num_logits=np.array([chunk.num_logits for chunk in chunks], np.int32),
            num_hidden=np.array([chunk.num_hidden for chunk in chunks], np.int32),
            image_embeds=np.concatenate(image_embeds) if image_embeds else None,
        )

    def _update_table(self, index: int, blocks: list[int]) -> None:
        if len(blocks) > self._tables.shape[1]:
            self._tables = np.pad(self._tables, ((0, 0), (0, len(blocks))))
        self._tables[index, : len(blocks)] = blocks


def _mark_images(chunk: Chunk[Job], ids: list[int]) -> list[Floats]:
    """Replaces the placeholders among the chunk's `ids`, and gives the rows that they stand for."""
    found = []
    for image in chunk.sequence.prompt.images:
        if positions := image.overlap(chunk.start, chunk.end):
            first, count = positions.start, len(positions)
            ids[first - chunk.start : first - chunk.start + count] = [IMAGE] * count
            rows = chunk.sequence.request.image_embeds[image.digest]
            found.append(rows[first - image.start :][:count])
    return found
