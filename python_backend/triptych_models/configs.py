"""Reading a checkpoint's config.json into a network's config class."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from triptych_contract.errors import TriptychError, quote

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Config = TypeVar("Config", bound="DataclassInstance")
# With this key false, transformers lets every token of any decoder see those after it.
CAUSAL = {"is_causal": True}


def read_config(kind: type[Config], values: Mapping[str, Any]) -> Config:
    """Take the keys that `kind` has fields for. Absent and null ones keep the class's default."""
    chosen = {}
    for field in dataclasses.fields(kind):
        value = values.get(field.name)
        if value is None:
            continue
        refusal = f"the config's {field.name} cannot be {quote(value)}"
        try:
            chosen[field.name] = msgspec.convert(value, field.type)
        except msgspec.ValidationError as error:
            raise TriptychError(f"{refusal}. {error}") from None
        if type(value) in (int, float) and not value > 0:
            raise TriptychError(f"{refusal}. Expected a number above 0")
    return kind(**chosen)


def unusual_option(values: Mapping[str, Any], usual: Mapping[str, Any]) -> str | None:
    """The first key that is set to something other than its usual value, with that setting."""
    for key, value in usual.items():
        if values.get(key) not in (None, value):
            return f"{key} {quote(values[key])}"
    return None


def head_size(width: int, heads: int) -> int:
    if width % heads:
        raise TriptychError(f"the config's width, {width}, does not divide into {heads} heads")
    return width // heads
