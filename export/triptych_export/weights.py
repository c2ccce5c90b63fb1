"""Reading a network's weights from a checkpoint, one tensor at a time."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import torch
from safetensors import safe_open
from torch import Tensor, nn

from triptych_contract.errors import TriptychError
from triptych_export.checkpoint import read_json
from triptych_models.weight_map import WeightMap

Module = TypeVar("Module", bound=nn.Module, covariant=True)
_PLAIN_FLOATS = {"F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16"}


@dataclass(frozen=True)
class _Entry:
    path: Path
    shape: tuple[int, ...]
    dtype: str
    mapped: Tensor | None = None
    # Where it is known by another name: its own, and the part of that tensor which it is.
    key: str | None = None
    part: tuple[int, slice] | None = None


class WeightFiles:
    """The tensors in some safetensors or PyTorch files. Opening reads only their headers."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.entries: dict[str, _Entry] = {}
        for path in paths:
            try:
                self.entries |= _list_tensors(path)
            except Exception as error:  # Each format has its own errors for a damaged file.
                reason = str(error).partition("\n")[0]
                raise TriptychError(f"cannot read the weights in {path}: {reason}") from error

    @staticmethod
    def in_folder(folder: Path) -> "WeightFiles":
        for name in ("model.safetensors", "pytorch_model.bin"):
            if (folder / name).exists():
                return WeightFiles([folder / name])
            index = folder / f"{name}.index.json"
            if index.exists():
                shards = sorted(set(read_json(index).get("weight_map", {}).values()))
                return WeightFiles(folder / shard for shard in shards)
        raise TriptychError(f"{folder} has no model.safetensors or pytorch_model.bin")

    def rename(self, key: str, name: str) -> None:
        entry = self.entries.pop(key)
        self.entries[name] = replace(entry, key=entry.key or key)

    def rename_starts(self, renames: Mapping[str, str]) -> None:
        for key in list(self.entries):
            self.rename(key, with_new_start(key, renames))

    def unstack(self, key: str, names: Sequence[Sequence[str]]) -> None:
        """Take [items, rows, ...] for its items, each cut into as many parts as it has names."""
        entry = self.entries.pop(key)
        for item, some in enumerate(names):
            size = entry.shape[1] // len(some)
            for index, name in enumerate(some):
                part = item, slice(index * size, (index + 1) * size)
                shape = (size, *entry.shape[2:])
                self.entries[name] = replace(entry, shape=shape, key=entry.key or key, part=part)

    def read(self, key: str) -> Tensor:
        entry = self.entries[key]
        if entry.mapped is not None:
            tensor = entry.mapped[entry.part or ...]
        else:
            with safe_open(entry.path, "pt") as file:
                stored = entry.key or key
                tensor = (
                    file.get_slice(stored)[entry.part] if entry.part else file.get_tensor(stored)
                )
        tensor = tensor.float()
        if not (tensor.sum().isfinite() or tensor.isfinite().all()):  # The first is far quicker.
            raise TriptychError(f"weight {key} in {entry.path.name} holds NaN or infinity")
        return tensor


def with_new_start(key: str, renames: Mapping[str, str]) -> str:
    """The first of `renames` that the key starts with is replaced."""
    for old, new in renames.items():
        if key.startswith(old):
            return new + key.removeprefix(old)
    return key


def _list_tensors(path: Path) -> dict[str, _Entry]:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {k: _Entry(path, tuple(s.get_shape()), s.get_dtype()) for k, s in slices.items()}
    with path.open("rb") as raw:
        is_zip = raw.read(2) == b"PK"  # Only this newer format can be mapped.
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    return {
        key: _Entry(
            path=path,
            shape=tuple(tensor.shape),
            dtype=str(tensor.dtype).removeprefix("torch."),
            mapped=tensor,
        )
        for key, tensor in tensors.items()
    }


@dataclass(frozen=True)
class Network(Generic[Module]):
    """A module on the meta device, and the way to its weights."""

    module: Module
    weight_map: WeightMap
    files: WeightFiles

    def weight(self, parameter: str) -> Tensor:
        return self.weight_map.parameters[parameter].value(self.files.read)

    def load(self) -> Module:
        """Give the module all of its weights, frozen."""
        state = {name: self.weight(name) for name in self.weight_map.parameters}
        self.module.load_state_dict(state, assign=True)
        return self.module.requires_grad_(False).eval()


def check_weights(source: str, networks: Sequence[Network[nn.Module]]) -> None:
    """The files that these networks share must hold their weights exactly, as plain floats."""
    entries = networks[0].files.entries
    wanted: dict[str, tuple[int, ...]] = {}
    for network in networks:
        for name, parameter in network.module.named_parameters():
            wanted |= network.weight_map.parameters[name].shapes(parameter.shape)
    for key in sorted(wanted.keys() & entries.keys()):
        entry = entries[key]
        if entry.dtype not in _PLAIN_FLOATS:
            raise TriptychError(
                f"{source} is already quantised ({key} is {entry.dtype}), which cannot be loaded; "
                "export the original checkpoint with --precision int8"
            )
        if entry.shape != wanted[key]:
            raise TriptychError(
                f"{source}: weight {key} has shape {list(entry.shape)}, "
                f"and the config calls for {list(wanted[key])}"
            )
    if missing := wanted.keys() - entries.keys():
        raise TriptychError(f"{source} is missing {_some(missing)}")
    ignored = [pattern for network in networks for pattern in network.weight_map.ignored]
    extra = entries.keys() - wanted.keys()
    if unused := [key for key in extra if not any(re.fullmatch(p, key) for p in ignored)]:
        raise TriptychError(f"{source} has {_some(unused)}, which the network would leave unused")


def _some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    noun = "weights" if len(names) > 1 else "weight"
    return f"the {noun} {', '.join(names[:4])}{more}"
