"""Captioned images in the Hugging Face imagefolder layout."""

import csv
import io
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triptych_contract.errors import TriptychError
from triptych_contract.text_files import read_text

_HELD_OUT_FOLDERS = ("test", "validation", "val", "dev")
_CAPTION_COLUMNS = ("text", "caption")


@dataclass(frozen=True)
class Example:
    image: Path
    caption: str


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
    if (path := folder / "metadata.jsonl").exists():
        rows = _json_rows(path)
    elif (path := folder / "metadata.csv").exists():
        rows = _csv_rows(path)
    else:
        raise TriptychError(f"{folder} has no metadata.jsonl or metadata.csv")
    examples = [_example(folder, row, f"{path}, line {line}") for line, row in rows]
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
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError as error:
            raise TriptychError(f"{path}, line {number}: not JSON ({error})") from error
        if not isinstance(row, dict):
            raise TriptychError(f"{path}, line {number}: not a JSON object")
        yield number, row


def _csv_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
        except csv.Error as error:
            raise TriptychError(f"{path}, line {reader.line_num}: {error}") from error
        # Spreadsheets can put a title above the header.
        for index, (_, row) in enumerate(rows):
            header = [cell.strip().lower() for cell in row]
            if "file_name" in header and len(header) > 1:
                for number, cells in rows[index + 1 :]:
                    if any(map(str.strip, cells[len(header) :])):
                        raise TriptychError(
                            f"{path}, line {number}: more cells than the header has; "
                            f"put quotes around a caption that holds {delimiter!r}"
                        )
                    yield number, dict(zip(header, cells, strict=False))
                return
    raise TriptychError(f"{path} has no header with file_name and text")
