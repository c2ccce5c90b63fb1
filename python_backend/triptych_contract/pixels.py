"""How a checkpoint wants its pictures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PixelRecipe:
    """Resize to `size` x `size` with a Pillow filter, then `(value * rescale - mean) / std`."""

    size: int
    resample: int
    rescale: float
    mean: list[float]
    std: list[float]
