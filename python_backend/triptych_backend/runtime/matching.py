"""Running a matching checkpoint's three networks on any number of items."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.runtime.grids import padding_mask
from triptych_backend.runtime.protocol import GridGraph
from triptych_contract.grid_shapes import into_grids
from triptych_contract.layout import FEATURES, MATCHING_GRAPHS

Texts = Sequence[Sequence[int]]


class MatchingNetworks:
    """Threads take turns, a batch at a time."""

    def __init__(self, load: Callable[[str], GridGraph], num_queries: int) -> None:
        self._graphs = {name: load(name) for name in MATCHING_GRAPHS}
        self._num_queries = num_queries
        self._turn = threading.Lock()

    def image_vectors(self, features: Floats) -> Floats:
        """The tower's output for up to one batch of images -> [images, queries, width]."""
        return self._run("image_branch", {FEATURES: features})

    def text_vectors(self, texts: Texts, between: Callable[[], None] = lambda: None) -> Floats:
        """[texts, 1, width]. `between` is called before each batch, and may raise to stop."""
        return self._over_texts("text_branch", texts, 0, {}, between)

    def match_logits(
        self, features: Floats, texts: Texts, between: Callable[[], None] = lambda: None
    ) -> Floats:
        """One image's features -> the log-odds that each text matches it, [texts]."""
        image: Tensors = {FEATURES: features[None]}
        logits = self._over_texts("matcher", texts, self._num_queries, image, between).mean(1)
        odds: Floats = logits[:, 1] - logits[:, 0]
        return odds

    def _over_texts(
        self, graph: str, texts: Texts, queries: int, more: Tensors, between: Callable[[], None]
    ) -> Floats:
        rows: dict[int, Floats] = {}
        for group in into_grids(list(map(len, texts))):
            between()
            lengths = [len(texts[index]) for index in group]
            ids = np.zeros((len(group), max(lengths)), np.int32)
            for padded, index in zip(ids, group, strict=True):
                padded[: len(texts[index])] = texts[index]
            inputs: Tensors = {
                "ids": ids,
                "positions": np.arange(max(lengths), dtype=np.int32),
                "mask": padding_mask([queries + length for length in lengths]),
            }
            rows.update(zip(group, self._run(graph, inputs | more), strict=True))
        return np.stack([rows[index] for index in range(len(texts))])

    def _run(self, graph: str, inputs: Tensors) -> Floats:
        with self._turn:
            return self._graphs[graph](inputs)[0]
