"""DeepEncoder V2 on a batch of pages."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from triptych_backend.arrays import Floats
from triptych_backend.inputs.images import normalised
from triptych_backend.inputs.pages import Bytes, from_page
from triptych_backend.runtime.protocol import Graph
from triptych_contract import layout
from triptych_contract.manifest import VisionSpec


class PageEncoder:
    """All the pages' tiles share batches, and so do their views."""

    def __init__(
        self, load: Callable[[Sequence[str], Sequence[int]], Graph], vision: VisionSpec
    ) -> None:
        """`load` takes the graphs to run in a row, and an item's shape."""
        assert vision.tiling
        self._preprocessing, self._tiling = vision.pixels, vision.tiling
        sides = {"tile": vision.tiling.tile_size, "view": vision.pixels.size}
        self._graphs = {
            kind: load(layout.PAGE_GRAPHS[kind], (3, n, n)) for kind, n in sides.items()
        }
        self.num_batches = 0

    def __call__(self, pages: Sequence[Bytes]) -> list[Floats]:
        """For each, the queries' outputs [rows, width]: its tiles', then its view's."""
        parts = [from_page(page, self._preprocessing, self._tiling) for page in pages]
        tiles = iter(self._run("tile", [tile for some, _ in parts for tile in some]))
        views = self._run("view", [view for _, (view,) in parts])
        return [
            np.concatenate([*islice(tiles, len(some)), view])
            for (some, _), view in zip(parts, views, strict=True)
        ]

    def _run(self, kind: str, pictures: Sequence[Bytes]) -> list[Floats]:
        rows: list[Floats] = []
        for first in range(0, len(pictures), layout.MAX_BATCH_VIEWS):
            batch = pictures[first : first + layout.MAX_BATCH_VIEWS]
            rows += list(
                self._graphs[kind](np.stack([normalised(p, self._preprocessing) for p in batch]))
            )
            self.num_batches += 1
        return rows
