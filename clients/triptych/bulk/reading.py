"""The rows of a file, a pipe or a folder, one at a time."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from triptych.bulk.columns import Columns, distinct_names
from triptych.bulk.rows import Row
from triptych.progress import say
from triptych_contract.errors import TriptychError, quote
from triptych_readers.folders import images_in
from triptych_readers.image_files import is_image_file
from triptych_readers.json_lines import read_json_lines
from triptych_readers.notes import Tell, tell_nobody, tell_skipped
from triptych_readers.tables import read_table
from triptych_readers.text_files import (
    NOT_DECODED,
    decode_lines,
    has_undecoded_bytes,
    read_lines,
)

STDIN = Path("-")
_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}


@dataclass(frozen=True)
class RowSource:
    """`kind` is text, csv or jsonl; by default, what the file's name says.

    `tell` is given what the user should know: a column or a code page that was assumed, and
    what was skipped.
    """

    path: Path
    kind: str | None = None
    column: str | None = None
    pairs: tuple[str, ...] = ()
    images: bool = True
    tell: Tell = say

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else str(self.path)

    def __iter__(self) -> Iterator[Row]:
        if not holds_images(self.path):
            return map(_decodable, self._read())
        if not self.path.is_dir():
            return iter([Row(image=self.path)])
        return iter([Row(image=path) for path in images_in(self.path, self.tell)])

    def count(self) -> int | None:
        """None where it can be read only once."""
        if self.path == STDIN or not (self.path.is_file() or self.path.is_dir()):
            return None
        return sum(1 for _ in replace(self, tell=tell_nobody))

    @property
    def _columns(self) -> Columns:
        return Columns(self.path.parent, self.column, self.pairs, self.images)

    def _read(self) -> Iterator[Row]:
        readers = {"text": self._read_texts, "csv": self._read_table, "jsonl": self._read_objects}
        kind = self.kind or _BY_SUFFIX.get(self.path.suffix.lower(), "text")
        if kind not in readers:
            raise TriptychError(f"--format takes {', '.join(readers)}, not {quote(kind)}")
        if kind == "text" and self.column is not None:
            raise TriptychError(f"--column needs a table; is {self} one? Say so with --format")
        if self.path == STDIN:
            return readers[kind](decode_lines(sys.stdin.buffer, str(self), self.tell))
        return readers[kind](read_lines(self.path, self.tell))

    def _read_texts(self, lines: Iterable[str]) -> Iterator[Row]:
        blank_lines: list[int] = []
        for number, line in enumerate(lines, 1):
            if not line.strip():
                blank_lines.append(number)
                continue
            is_first_text = number == len(blank_lines) + 1
            if is_first_text and self.kind is None and names_an_image(line.strip()):
                raise TriptychError(
                    f"{self} lists pictures, such as {quote(line.strip())}; give them with --image "
                    "or their folder with --input, or read the names as text with --format text"
                )
            yield Row(line.removesuffix("\n"), line=number)
        self._tell_empty_lines(blank_lines)

    def _read_table(self, lines: Iterable[str]) -> Iterator[Row]:
        columns = self._columns
        table = read_table(lines, str(self), columns)
        try:
            roles = columns.roles(table.header)
        except TriptychError as error:
            raise TriptychError(f"{self}: {error}") from None
        if column := columns.ambiguous_choice(table.header, roles):
            self._name_the_column(column)
        names = distinct_names(table.header)
        blank_lines: list[int] = []
        # A cleared record keeps its place if any record follows it. Spreadsheets leave many of
        # them below the data.
        cleared_lines: list[int] = []
        for record in table.records:
            if record.is_empty:
                empty_lines = cleared_lines if record.cells else blank_lines
                empty_lines.append(record.line)
                continue
            for line in cleared_lines:
                yield Row(line=line, error="the row is empty")
            cleared_lines.clear()
            if record.error:
                yield Row(line=record.line, error=record.error)
            else:
                yield columns.row(dict(zip(names, record.cells, strict=True)), roles, record.line)
        self._tell_empty_lines(sorted(blank_lines + cleared_lines))

    def _read_objects(self, lines: Iterable[str]) -> Iterator[Row]:
        columns = self._columns
        named: set[str] = set()
        for record in read_json_lines(lines, str(self)):
            if record.error:
                yield Row(line=record.line, error=f"this is {record.error}")
                continue
            if not isinstance(record.value, dict):
                yield columns.row({"text": record.value}, {"text": 0}, record.line)
                continue
            keys = list(record.value)
            if not columns.is_header(keys):
                yield Row(line=record.line, error=columns.missing(keys), columns=record.value)
                continue
            try:
                roles = columns.roles(keys)
            except TriptychError as error:
                yield Row(line=record.line, error=str(error), columns=record.value)
                continue
            column = columns.ambiguous_choice(keys, roles)
            if column and column not in named:
                named.add(column)
                self._name_the_column(column)
            yield columns.row(record.value, roles, record.line)

    def _name_the_column(self, column: str) -> None:
        self.tell(f"{self}: the text is read from {quote(column)}; --column chooses another")

    def _tell_empty_lines(self, numbers: list[int]) -> None:
        tell_skipped(self.tell, str(self), "empty", [f"line {number}" for number in numbers])


def _decodable(row: Row) -> Row:
    if any(has_undecoded_bytes(text) for text in (row.text, row.pair) if text):
        return replace(row, error=f"this is {NOT_DECODED}")
    return row


def holds_images(path: Path) -> bool:
    """True if an --input is a folder or one image, and not a file of rows."""
    return path != STDIN and (path.is_dir() or is_image_file(path))


def names_an_image(text: str) -> bool:
    """A bare word stays a text, even if an image in the working folder has that name."""
    path = Path(text)
    return bool(path.suffix or len(path.parts) > 1) and is_image_file(path)
