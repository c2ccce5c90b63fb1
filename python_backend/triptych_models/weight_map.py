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
    by `factor`. Or else it is stored in another `shape`, from which `convert` makes it.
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

    def shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """What the checkpoint must hold for a parameter of this shape."""
        keys = (self.key, *self.joined)
        shares = self.shares or (1,) * len(keys)
        order = -1 if self.transposed else 1
        rows = (self.before + shape[0] * share // sum(shares) + self.after for share in shares)
        return {k: self.shape or (n, *shape[1:])[::order] for k, n in zip(keys, rows, strict=True)}

    def value(self, read: Callable[[str], Tensor]) -> Tensor:
        tensor = read(self.key).T if self.transposed else read(self.key)
        if self.joined:
            tensor = torch.cat([tensor, *map(read, self.joined)])
        if self.before or self.after:
            tensor = tensor[self.before : len(tensor) - self.after].clone()
        if self.convert:
            tensor = self.convert(tensor)
        return (tensor if self.factor == 1 else tensor * self.factor).contiguous()


@dataclass(frozen=True)
class WeightMap:
    """Parameter name -> its place. `ignored` holds regular expressions for keys we leave unread."""

    parameters: Mapping[str, Stored]
    ignored: tuple[str, ...] = ()

    def under(self, prefix: str) -> "WeightMap":
        """For the same network as a part of a larger checkpoint."""
        parameters = {
            name: replace(one, key=prefix + one.key, joined=tuple(prefix + k for k in one.joined))
            for name, one in self.parameters.items()
        }
        return WeightMap(parameters, tuple(f"{re.escape(prefix)}(?:{p})" for p in self.ignored))


def layer(name: str, key: str, transposed: bool = False) -> dict[str, Stored]:
    """The entries for a layer that has a weight and a bias."""
    return {
        f"{name}.weight": Stored(f"{key}.weight", transposed),
        f"{name}.bias": Stored(f"{key}.bias"),
    }


def first_present(keys: Collection[str], *names: str) -> str:
    """Tied weights may be saved under any of their names. With none there, the last is missed."""
    return next((name for name in names if name in keys), names[-1])
