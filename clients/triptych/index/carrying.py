"""The input's own columns as Parquet columns, with no value changed."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa

from triptych.index.layout import OWN_COLUMNS, CarriedColumn, storable

_LARGEST_EXACT_FLOAT = 2**53
_LARGEST_INT64 = 2**63 - 1
# A column has the first type that takes every kind of value in it, or else it is JSON text.
_TYPES = (
    ({"string"}, pa.string()),
    ({"boolean"}, pa.bool_()),
    ({"small integer", "large integer"}, pa.int64()),
    ({"small integer", "float"}, pa.float64()),
)


class ColumnSurvey:
    """Sees every row before any is written, since a JSON Lines file has no header and no types."""

    def __init__(self) -> None:
        self._kinds: dict[str, set[str]] = defaultdict(set)

    def add(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            kinds = self._kinds[name]
            if value is not None:
                kinds.add(_kind_of(value))

    def columns(self) -> list[CarriedColumn]:
        """In the order of their first appearance."""
        # Some readers of Parquet ignore letter case.
        taken = {name.casefold() for name in [*OWN_COLUMNS, *self._kinds]}
        columns = []
        for name in self._kinds:
            stored_name = storable(name)
            if not name or stored_name != name or name.casefold() in OWN_COLUMNS:
                stored_name = f"input_{stored_name}"
                while stored_name.casefold() in taken:
                    stored_name = f"input_{stored_name}"
                taken.add(stored_name.casefold())
            is_json = self._type_of(name) is None
            columns.append(CarriedColumn(name=name, stored_name=stored_name, is_json=is_json))
        return columns

    def array(self, name: str, rows: Sequence[Mapping[str, object]]) -> pa.Array:
        """One column of some rows. A row without that key has null."""
        values = [row.get(name) for row in rows]
        own_type = self._type_of(name)
        if own_type is None:
            values = [
                None if one is None else json.dumps(one, ensure_ascii=False) for one in values
            ]
        values = [storable(one) if isinstance(one, str) else one for one in values]
        return pa.array(values, pa.string() if own_type is None else own_type)

    def _type_of(self, name: str) -> pa.DataType | None:
        return next((one for kinds, one in _TYPES if self._kinds[name] <= kinds), None)


def _kind_of(value: object) -> str:
    if isinstance(value, str):
        return "string"
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, float):
        return "float"
    if isinstance(value, int) and abs(value) <= _LARGEST_INT64:
        return "small integer" if abs(value) <= _LARGEST_EXACT_FLOAT else "large integer"
    return "other"
