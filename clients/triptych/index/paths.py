"""Paths as an index stores them: from its own folder, so that the two can move together."""

import os
from pathlib import Path


def folder_of(index: Path) -> Path:
    """If the index is a link, that of the file behind it."""
    return index.resolve().parent if index.is_symlink() else index.parent


def to_stored(path: Path, folder: Path) -> str:
    """A link inside the folder stays in the path, since it moves with the folder."""
    path = path.absolute()
    folder = folder.absolute()
    if path.is_relative_to(folder):
        return path.relative_to(folder).as_posix()
    if path.anchor != folder.anchor:
        return path.as_posix()
    real = Path(os.path.realpath(path.parent), path.name)
    return Path(os.path.relpath(real, folder.resolve())).as_posix()


def from_stored(stored: str, folder: Path, first_folder: Path) -> Path:
    """An index that was moved without its files finds them from where it was written."""
    places = [_joined(folder, stored), _joined(first_folder, stored)]
    return next(filter(os.path.exists, places), places[0])


def _joined(folder: Path, stored: str) -> Path:
    if stored.startswith("../"):
        return Path(os.path.normpath(folder.resolve() / stored))
    return folder / stored
