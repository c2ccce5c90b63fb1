"""CSV files as spreadsheets save them."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from triptych.bulk.columns import Columns, folded
from triptych.bulk.rows import Row
from triptych_contract.errors import TriptychError, quote

# A file of one column has no delimiter, so its commas and semicolons are text.
_NO_DELIMITER = "\uffff"
_DELIMITERS = f"{_NO_DELIMITER},;\t|"
_HEADER_WITHIN = 20
csv.field_size_limit(16 * 2**20)


class _Record(NamedTuple):
    """`cells` is None where a quote is out of place."""

    line: int
    cells: list[str] | None

    @property
    def size(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells or ())


def read_table(lines: Iterable[str], columns: Columns) -> Iterator[Row]:
    lines = iter(lines)
    start = list(islice(lines, _HEADER_WITHIN))
    if not any(map(str.strip, start)):
        return
    delimiter, (at, header) = _find_header(start, columns)
    assert header
    roles, names = columns.roles(header), list(map(folded, header))
    spaced = f"{delimiter} " in start[at - 1]
    for record in _records(chain(start, lines), delimiter=delimiter, skipinitialspace=spaced):
        line, cells = record
        if line <= at:
            continue
        if cells is None:
            yield Row(line=line, error="a quote is out of place")
        elif any(map(str.strip, cells[len(header) :])):
            many = f"{len(cells)} cells under a header of {len(header)}"
            yield Row(line=line, error=f"the row has {many}; quote a text that holds {delimiter!r}")
        # Files that were joined repeat their header.
        elif record.size and (len(header) == 1 or list(map(folded, cells)) != names):
            yield columns.row(
                {role: cells[n] if cells[n:] else "" for role, n in roles.items()}, line
            )


def _records(lines: Iterator[str], **dialect: Any) -> Iterator[_Record]:
    """A stray quote spoils its own line alone: the lines that it swallowed are read again."""
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line)
            yield line

    number = 1
    while True:
        taken.clear()
        try:
            if (cells := next(csv.reader(feed(), strict=True, **dialect), None)) is None:
                return
            yield _Record(number, cells)
            number += len(taken)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            # Such files are often written with no quoting at all.
            plain = (delimiter := dialect["delimiter"]) in ("\t", _NO_DELIMITER)
            yield _Record(number, taken[0].removesuffix("\n").split(delimiter) if plain else None)
            number += 1


def _find_header(start: list[str], columns: Columns) -> tuple[str, _Record]:
    """The fullest record that names a column of ours, where those above it can only be a title."""
    found, doubt = [], None
    for delimiter in _DELIMITERS:
        records = list(_records(iter(start), delimiter=delimiter, skipinitialspace=True))
        for at, record in enumerate(records):
            if not record.cells or not columns.is_header(record.cells):
                continue
            if at and folded(start[0]) == "text":
                break  # This is a row of a file with one column.
            # A title is shorter than the header, or has an empty line below it.
            above = records[at - 1] if at else None
            if above and above.size >= record.size and not _is_plain_title(above, record, columns):
                doubt = doubt or (above.line, record.line)
                break
            found.append((record.size, -at, delimiter, record))
            if record.size > 1:
                break
    if found:
        return max(found, key=lambda one: one[:2])[2:]
    if doubt:
        lines = " or ".join(f"line {n}, {quote(start[n - 1].strip())}," for n in doubt)
        raise TriptychError(f"{lines} could be the header; name the text's column with --column")
    raise TriptychError(columns.missing([line.strip() for line in start if line.strip()][:2]))


def _is_plain_title(above: _Record, header: _Record, columns: Columns) -> bool:
    """Of a line that is no shorter than the header below it."""
    if columns.text_column is not None or (above.cells or [""])[0].startswith("sep="):
        return True
    return [*map(folded, header.cells or ())] == ["text"]
