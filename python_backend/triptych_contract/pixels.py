"""How a checkpoint wants its pictures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `size` x `size` with a Pillow filter, then `(value * rescale - mean) / std`."""

    size: int
    resample: int
    rescale: float
    mean: list[float]
    std: list[float]


@dataclass(frozen=True)
class Tiling:
    """For a page: a view of all of it on `background`, and if it is larger than one tile, tiles."""

    tile_size: int
    least_tiles: int
    most_tiles: int
    rows_per_tile: int
    background: list[int]
