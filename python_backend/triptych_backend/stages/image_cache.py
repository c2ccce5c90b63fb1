"""Remembering what a graph made of an image, by the image's content."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from cachetools import LRUCache

from triptych_backend.arrays import Floats

# Gives the rows of each item of a batch.
OnItems = Callable[[Sequence[npt.NDArray[Any]]], list[Floats]]


class ImageCache:
    """A graph that skips the items it has seen. The least recently used are forgotten first.

    The key is a hash of the pixel values, so a picture is found again in whatever form it comes.
    Items with different salts share nothing.
    """

    def __init__(self, graph: OnItems, max_bytes: int) -> None:
        self._graph = graph
        self._rows: LRUCache[bytes, Floats] = LRUCache(max_bytes, lambda rows: rows.nbytes)
        self._hits = 0
        self._misses = 0

    def __call__(self, batch: Sequence[npt.NDArray[Any]], salts: Sequence[bytes]) -> list[Floats]:
        keys = [
            hashlib.sha256(np.ascontiguousarray(item).data).digest() + salt
            for item, salt in zip(batch, salts, strict=True)
        ]
        found = {key: self._rows[key] for key in keys if key in self._rows}
        if new := {key: index for index, key in enumerate(keys) if key not in found}:
            made = self._graph([batch[index] for index in new.values()])
            found |= {key: rows.copy() for key, rows in zip(new, made, strict=True)}
        self._misses += len(new)
        self._hits += len(keys) - len(new)
        for key in keys:
            if found[key].nbytes <= self._rows.maxsize and np.isfinite(found[key]).all():
                self._rows[key] = found[key]
        return [found[key] for key in keys]

    def metrics(self) -> dict[str, int]:
        return {
            "image_cache_hits_total": self._hits,
            "image_cache_misses_total": self._misses,
            "image_cache_bytes": int(self._rows.currsize),
        }
