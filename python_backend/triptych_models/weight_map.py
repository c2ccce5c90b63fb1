"""Where each parameter of a network lies in a checkpoint."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Stored:
    """A parameter's key in the checkpoint, and how it is made from what is stored there.

    It may be stored [in, out]; have the rows of the keys in `joined` after its own, in equal parts
    or by `shares`; or leave out so many rows `before` and `after` its own. Last, it is multiplied
    by `factor`, and each of its rows by that row's value in `scaled_by`. Or else it is stored in
    another `shape`, from which `convert` makes it.
    """

    key: str
    transposed: bool = False
    joined: tuple[str, ...] = ()
    before: int = 0
    after: int = 0
    factor: float = 1.0
    shares: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    convert: Callable[[Tensor], Tensor] | None = None
    scaled_by: str | None = None

    def shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """What the checkpoint must hold for a parameter of this shape."""
        keys = (self.key, *self.joined)
        shares = self.shares or (1,) * len(keys)
        order = -1 if self.transposed else 1
        rows = (self.before + shape[0] * share // sum(shares) + self.after for share in shares)
        found = {k: self.shape or (n, *shape[1:])[::order] for k, n in zip(keys, rows, strict=True)}
        if self.scaled_by:
            found[self.scaled_by] = (shape[0],)
        return found

    def value(self, read: Callable[[str], Tensor]) -> Tensor:
        tensor = read(self.key).T if self.transposed else read(self.key)
        if self.joined:
            tensor = torch.cat([tensor, *map(read, self.joined)])
        if self.before or self.after:
            tensor = tensor[self.before : len(tensor) - self.after].clone()
        if self.convert:
            tensor = self.convert(tensor)
        if self.scaled_by:
            tensor = (tensor.movedim(0, -1) * read(self.scaled_by)).movedim(-1, 0)
        return (tensor if self.factor == 1 else tensor * self.factor).contiguous()


@dataclass(frozen=True)
class WeightMap:
    """Parameter name -> its place. `ignored` holds regular expressions for keys we leave unread."""

    parameters: Mapping[str, Stored]
    ignored: tuple[str, ...] = ()

    def under(self, prefix: str) -> "WeightMap":
        """For the same network as a part of a larger checkpoint."""
        parameters = {
            name: replace(
                one,
                key=prefix + one.key,
                joined=tuple(prefix + key for key in one.joined),
                scaled_by=one.scaled_by and prefix + one.scaled_by,
            )
            for name, one in self.parameters.items()
        }
        return WeightMap(parameters, tuple(f"{re.escape(prefix)}(?:{p})" for p in self.ignored))


def layer(name: str, key: str, transposed: bool = False) -> dict[str, Stored]:
    """The entries for a layer that has a weight and a bias."""
    return {
        f"{name}.weight": Stored(f"{key}.weight", transposed),
        f"{name}.bias": Stored(f"{key}.bias"),
    }


def part_of_layer(
    name: str, keys: tuple[str, str], place: int, count: int, rows: int
) -> dict[str, Stored]:
    """For a layer stored as one of `count` with so many rows each. `keys` has weight and bias."""
    return {
        f"{name}.{part}": Stored(key, before=place * rows, after=(count - 1 - place) * rows)
        for part, key in zip(("weight", "bias"), keys, strict=True)
    }


def first_present(keys: Collection[str], *names: str) -> str:
    """Tied weights may be saved under any of their names. With none there, the last is missed."""
    return next((name for name in names if name in keys), names[-1])
