"""Running the text tower of a model that embeds images and texts in one space."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.runtime.grids import MASKED
from triptych_backend.runtime.protocol import GridGraph
from triptych_contract.errors import InvalidRequest
from triptych_contract.grid_shapes import into_grids
from triptych_contract.manifest import TextTowerSpec


class TextTower:
    """Threads take turns, a batch at a time."""

    def __init__(self, graph: GridGraph, spec: TextTowerSpec) -> None:
        self._graph = graph
        self._spec = spec
        self._turn = threading.Lock()

    def __call__(
        self, texts: Sequence[Sequence[int]], between: Callable[[], None] = lambda: None
    ) -> Floats:
        """[texts, width]. `between` is called before each batch, and may raise to stop."""
        texts = [self._as_read(ids) for ids in texts]
        vectors = np.empty((len(texts), self._spec.width), np.float32)
        for group in into_grids(list(map(len, texts))):
            between()
            lengths = np.array([len(texts[index]) for index in group])
            longest = lengths.max()
            ids = np.zeros((len(group), longest), np.int32)
            for padded, index in zip(ids, group, strict=True):
                padded[: len(texts[index])] = texts[index]
            mask = np.zeros((len(group), 1, longest, longest), np.float32)
            if self._spec.pad_id is None:
                mask += np.triu(np.full((longest, longest), MASKED, np.float32), 1)
            positions = np.arange(longest, dtype=np.int32)
            inputs: Tensors = {"ids": ids, "positions": positions, "mask": mask}
            with self._turn:
                (rows,) = self._graph(inputs)
            vectors[group] = rows[np.arange(len(group)), lengths - 1]
        return vectors

    def _as_read(self, given: Sequence[int]) -> list[int]:
        """So that the last token is the one that gives the vector."""
        spec = self._spec
        ids = list(given)
        if spec.pad_id is not None:
            return ids + [spec.pad_id] * (spec.context_tokens - len(ids))
        if spec.end_id is None:
            return ids[: ids.index(max(ids)) + 1]
        if spec.end_id not in ids:
            raise InvalidRequest(f"input_ids must hold the end token, {spec.end_id}")
        return ids[: ids.index(spec.end_id) + 1]
