"""Captioned images in the Hugging Face imagefolder layout."""

import io
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triptych_contract.errors import TriptychError, quote
from triptych_export.progress import say
from triptych_readers.json_lines import read_json_lines
from triptych_readers.notes import tell_skipped
from triptych_readers.tables import folded, read_table
from triptych_readers.text_files import read_text

_HELD_OUT_FOLDERS = ("test", "validation", "val", "dev")
_CAPTION_COLUMNS = ("text", "caption")


@dataclass(frozen=True)
class Example:
    image: Path
    caption: str


class _MetadataSchema:
    is_exact = True

    def is_header(self, cells: list[str]) -> bool:
        return len(cells) > 1 and "file_name" in map(folded, cells)

    def missing(self, seen: object) -> str:
        return f"there is no header with file_name and text in {quote(seen, 120)}"


def read_dataset(folder: Path) -> tuple[list[Example], list[Example]]:
    """Training and held-out examples. With no held-out folder, a tenth of the pictures serve."""
    if not folder.is_dir():
        raise TriptychError(f"there is no folder {folder}")
    train = _read_split(folder / "train" if (folder / "train").is_dir() else folder)
    for name in _HELD_OUT_FOLDERS:
        if (folder / "train").is_dir() and (folder / name).is_dir():
            return train, _read_split(folder / name)
    pictures = sorted({example.image for example in train})
    if len(pictures) < 2:
        raise TriptychError(f"{folder} needs at least two pictures: one is held out")
    held = set(random.Random(0).sample(pictures, max(1, len(pictures) // 10)))
    return [e for e in train if e.image not in held], [e for e in train if e.image in held]


def _read_split(folder: Path) -> list[Example]:
    path = folder / "metadata.jsonl"
    read_rows = _json_rows
    if not path.exists():
        path = folder / "metadata.csv"
        read_rows = _csv_rows
    if not path.exists():
        raise TriptychError(f"{folder} has no metadata.jsonl or metadata.csv")
    examples = [_example(folder, row, f"{path}, line {line}") for line, row in read_rows(path)]
    if not examples:
        raise TriptychError(f"{path} lists no pictures")
    return examples


def _example(folder: Path, row: dict[str, Any], where: str) -> Example:
    name = row.get("file_name")
    caption = next((row[column] for column in _CAPTION_COLUMNS if column in row), None)
    if not isinstance(name, str) or not name.strip():
        raise TriptychError(f"{where}: there is no file_name")
    if not isinstance(caption, str) or not caption.strip():
        raise TriptychError(f"{where}: there is no caption under `text` or `caption`")
    image = folder / name.strip().replace("\\", "/")
    if not image.is_file():
        raise TriptychError(f"{where}: there is no picture {image}")
    return Example(image, caption.strip())


def _json_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for record in read_json_lines(io.StringIO(read_text(path, say)), str(path)):
        if not isinstance(record.value, dict):
            error = record.error or "not a JSON object"
            raise TriptychError(f"{path}, line {record.line}: {error}")
        yield record.line, {folded(key): value for key, value in record.value.items()}


def _csv_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = io.StringIO(read_text(path, say))
    table = read_table(lines, str(path), _MetadataSchema(), skip_initial_space=True)
    names = list(map(folded, table.header))
    empty_lines = []
    for record in table.records:
        if record.error:
            raise TriptychError(f"{path}, line {record.line}: {record.error}")
        if record.is_empty:
            empty_lines.append(f"line {record.line}")
        else:
            yield record.line, dict(zip(names, record.cells, strict=True))
    tell_skipped(say, str(path), "empty", empty_lines)
