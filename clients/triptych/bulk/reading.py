"""The rows of a file, a pipe or a folder, one at a time."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from triptych.bulk.columns import Columns
from triptych.bulk.decoding import STDIN, UNDECODED, opened
from triptych.bulk.rows import Row
from triptych.bulk.tables import read_table
from triptych_contract.errors import TriptychError, quote

_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".heic", ".heif", ".avif"),
}
_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}


def _read_lines(lines: Iterable[str], _: Columns) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield Row(line.removesuffix("\n"), line=number)


def _read_objects(lines: Iterable[str], columns: Columns) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not (line := line.strip().removeprefix("\ufeff")):  # Joined files have several marks.
            continue
        if number == 1 and re.match(r'\[\s*([{"]|$)', line):
            raise TriptychError("this is one JSON array; JSON Lines has one object on each line")
        try:
            found = json.loads(line, parse_constant=lambda _: None)
            if not isinstance(found, dict):
                yield columns.row({"text": found}, number)
                continue
            if not columns.is_header(keys := list(found)):
                raise TriptychError(columns.missing(keys))
            values = {role: found[keys[at]] for role, at in columns.roles(keys).items()}
            yield columns.row(values, number)
        except (ValueError, RecursionError) as error:
            yield Row(line=number, error=f"this is not JSON ({getattr(error, 'msg', error)})")
        except TriptychError as error:
            yield Row(line=number, error=str(error))


_READERS: dict[str, Callable[[Iterable[str], Columns], Iterator[Row]]] = {
    "text": _read_lines,
    "csv": read_table,
    "jsonl": _read_objects,
}


@dataclass(frozen=True)
class Source:
    """`kind` is text, csv or jsonl; by default, what the file's name says."""

    path: Path
    kind: str | None = None
    column: str | None = None
    pairs: tuple[str, ...] = ()
    images: bool = True

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else str(self.path)

    def __iter__(self) -> Iterator[Row]:
        if self.path != STDIN and self.path.is_dir():
            return iter([Row(image=path) for path in list_images(self.path)])
        return map(_decodable, self._read())

    def count(self) -> int | None:
        """None where it can be read only once."""
        again = self.path != STDIN and (self.path.is_file() or self.path.is_dir())
        return sum(1 for _ in self) if again else None

    def _read(self) -> Iterator[Row]:
        kind = self.kind or _BY_SUFFIX.get(self.path.suffix.lower(), "text")
        if kind not in _READERS:
            raise TriptychError(f"--format takes {', '.join(_READERS)}, not {quote(kind)}")
        if kind == "text" and self.column is not None:
            raise TriptychError(f"--column needs a table; is {self} one? Say so with --format")
        with opened(self.path) as lines:
            try:
                yield from _READERS[kind](
                    lines, Columns(self.path.parent, self.column, self.pairs, self.images)
                )
            except TriptychError as error:
                raise TriptychError(f"{self}: {error}") from None


def _decodable(row: Row) -> Row:
    if any(UNDECODED in text for text in (row.text, row.pair) if text):
        return replace(row, error="this is not UTF-8; save the file as UTF-8")
    return row


def list_images(folder: Path) -> list[Path]:
    """Those in a folder and below it. Hidden files and folders are some program's own."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _IMAGE_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.is_file()
    )
