"""CSV files as spreadsheets save them."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Protocol

from triptych_contract.errors import TriptychError, quote

# A file of one column has no delimiter, so its commas and semicolons are text.
_NO_DELIMITER = "\uffff"
_DELIMITERS = f"{_NO_DELIMITER},;\t|"
_HEADER_WITHIN = 20
csv.field_size_limit(16 * 2**20)


class Schema(Protocol):
    """What a table's reader looks for in its header."""

    @property
    def is_exact(self) -> bool:
        """True if the names were given, so that a line which has them is surely the header."""

    def is_header(self, cells: list[str]) -> bool: ...

    def missing(self, seen: object) -> str:
        """The message for a file that opens with `seen` and has no such header."""


@dataclass(frozen=True)
class Record:
    """`line` is where it starts. A blank line has no cells, and nor has one with an `error`."""

    line: int
    cells: list[str]
    error: str | None = None

    @property
    def num_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def is_empty(self) -> bool:
        return not self.num_filled and not self.error


@dataclass(frozen=True)
class Table:
    """A record that has cells has one for each of the header's."""

    header: list[str]
    records: Iterator[Record]


def folded(name: str) -> str:
    """A column's name, as it is compared."""
    return name.strip().removeprefix("\ufeff").casefold()


def read_table(
    lines: Iterable[str], name: str, schema: Schema, skip_initial_space: bool = False
) -> Table:
    """A space after a delimiter is skipped on request, or if the header has one."""
    lines = iter(lines)
    opening = list(islice(lines, _HEADER_WITHIN))
    if not any(map(str.strip, opening)):
        return Table([], iter(()))
    delimiter, header = _find_header(opening, name, schema)
    is_spaced = skip_initial_space or f"{delimiter} " in opening[header.line - 1]
    records = _parse(chain(opening, lines), delimiter, is_spaced)
    return Table(header.cells, _records_below(header, records, delimiter))


def _records_below(header: Record, records: Iterator[Record], delimiter: str) -> Iterator[Record]:
    width = len(header.cells)
    names = list(map(folded, header.cells))
    for record in records:
        # Files that were joined repeat their header.
        is_header_again = width > 1 and list(map(folded, record.cells)) == names
        if record.line <= header.line or is_header_again:
            continue
        if not record.cells:
            yield record
        elif any(map(str.strip, record.cells[width:])):
            error = (
                f"the row has {len(record.cells)} cells under a header of {width}; "
                f"quote a text that holds {delimiter!r}"
            )
            yield Record(record.line, [], error)
        else:
            padding = [""] * (width - len(record.cells))
            yield Record(record.line, record.cells[:width] + padding)


def _parse(lines: Iterator[str], delimiter: str, is_spaced: bool) -> Iterator[Record]:
    """A stray quote spoils its own line alone: the lines that it swallowed are read again."""
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while True:
            line = again.popleft() if again else next(lines, None)
            if line is None:
                return
            taken.append(line)
            yield line

    number = 1
    while True:
        taken.clear()
        reader = csv.reader(feed(), strict=True, delimiter=delimiter, skipinitialspace=is_spaced)
        try:
            cells = next(reader, None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            if delimiter in ("\t", _NO_DELIMITER):  # Such files are often written with no quoting.
                yield Record(number, taken[0].removesuffix("\n").split(delimiter))
            else:
                yield Record(number, [], "a quote is out of place")
            number += 1
            continue
        if cells is None:
            return
        is_blank = len(cells) == 1 and not taken[0].strip()
        yield Record(number, [] if is_blank else cells)
        number += len(taken)


def _find_header(opening: list[str], name: str, schema: Schema) -> tuple[str, Record]:
    """The fullest record that fits the schema, where those above it can only be a title."""
    candidates: list[tuple[str, Record]] = []
    doubtful_lines = None
    for delimiter in _DELIMITERS:
        above = None
        for record in _parse(iter(opening), delimiter, is_spaced=True):
            if schema.is_header(record.cells):
                if above and folded(opening[0]) == "text":
                    break  # This is a row of a file with one column.
                if above and not _is_title(above, record, schema):
                    doubtful_lines = doubtful_lines or (above.line, record.line)
                    break
                candidates.append((delimiter, record))
                if record.num_filled > 1:
                    break
            above = record
    if candidates:
        return max(candidates, key=lambda one: (one[1].num_filled, -one[1].line))
    if doubtful_lines:
        both = " or ".join(f"line {n}, {quote(opening[n - 1].strip())}," for n in doubtful_lines)
        raise TriptychError(
            f"{name}: {both} could be the header; name the text's column with --column"
        )
    seen = [line.strip() for line in opening if line.strip()]
    raise TriptychError(f"{name}: {schema.missing(seen[:2])}")


def _is_title(above: Record, header: Record, schema: Schema) -> bool:
    """A title is shorter than the header, or has an empty line below it."""
    if above.num_filled < header.num_filled or schema.is_exact:
        return True
    return above.cells[0].startswith("sep=") or list(map(folded, header.cells)) == ["text"]
