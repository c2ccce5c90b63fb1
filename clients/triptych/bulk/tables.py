"""CSV files as spreadsheets save them."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from triptych.bulk.columns import Columns
from triptych.bulk.rows import Row
from triptych_contract.errors import TriptychError

_DELIMITERS = ",;\t|"
# A file of one column has no delimiter, so its commas and semicolons are text.
_NO_DELIMITER = "\uffff"
_HEADER_WITHIN = 20
csv.field_size_limit(16 * 2**20)


def read_table(lines: Iterable[str], columns: Columns) -> Iterator[Row]:
    lines = iter(lines)
    start = list(islice(lines, _HEADER_WITHIN))
    if not any(map(str.strip, start)):
        return
    at, delimiter, header = _find_header(start, columns)
    roles = columns.roles(header)
    reader = csv.reader(chain(start[at + 1 :], lines), delimiter=delimiter, strict=True)
    while True:
        line = at + 2 + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = at + 1 + reader.line_num
            yield Row(
                line=line, error=f"a quote is out of place, here or up to line {last} ({error})"
            )
            continue
        if any(map(str.strip, cells[len(header) :])):
            many = f"{len(cells)} cells under a header of {len(header)}"
            yield Row(line=line, error=f"the row has {many}; quote a text that holds {delimiter!r}")
        elif any(map(str.strip, cells)):
            yield columns.row({role: cells[n] for role, n in roles.items() if n < len(cells)}, line)


def _find_header(start: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names a column of ours. Those above it are a title."""
    for at, line in enumerate(start):
        splits = {}
        for delimiter in (_NO_DELIMITER, *_DELIMITERS):
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if columns.is_header(cells):
                    splits[delimiter] = cells
        if splits:
            delimiter = max(splits, key=lambda one: len(splits[one]))
            return at, delimiter, splits[delimiter]
    raise TriptychError(columns.missing([line.strip() for line in start if line.strip()][:2]))
