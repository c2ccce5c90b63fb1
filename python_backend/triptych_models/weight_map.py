"""Where each parameter of a network lies in a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Stored:
    """A parameter's key in the checkpoint, and whether it is stored [in, out]."""

    key: str
    transposed: bool = False


@dataclass(frozen=True)
class WeightMap:
    """Parameter name -> its place. `ignored` holds regular expressions for keys we leave unread."""

    parameters: Mapping[str, Stored]
    ignored: tuple[str, ...] = ()


def layer(name: str, key: str, transposed: bool = False) -> dict[str, Stored]:
    """The entries for a layer that has a weight and a bias."""
    return {
        f"{name}.weight": Stored(f"{key}.weight", transposed),
        f"{name}.bias": Stored(f"{key}.bias"),
    }
