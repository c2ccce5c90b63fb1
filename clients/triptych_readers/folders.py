"""The images in a folder and below it, and what else is there."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from triptych_contract.errors import TriptychError
from triptych_readers.image_files import is_image_file
from triptych_readers.notes import Tell, tell_skipped


@dataclass
class Listing:
    """Each is in order of path. A skipped folder stands for all that is in it."""

    images: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)


def list_folder(folder: Path) -> Listing:
    """Links are followed. Hidden files and folders are some program's own, and are skipped."""
    listing = Listing()
    try:
        _visit(folder, [], listing)
    except OSError as error:
        raise TriptychError(f"cannot read {folder}: {error.strerror}") from error
    return listing


def images_in(folder: Path, tell: Tell) -> list[Path]:
    """`tell` is told what was skipped."""
    listing = list_folder(folder)
    names = [str(path.relative_to(folder)) for path in listing.skipped]
    tell_skipped(tell, str(folder), "hidden, unreadable or not images", names)
    return listing.images


def _visit(folder: Path, outer_folders: list[Path], listing: Listing) -> None:
    open_folders = [*outer_folders, folder.resolve()]
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            listing.skipped.append(path)
        elif is_image_file(path):
            listing.images.append(path)
        elif _can_enter(path, open_folders):
            _visit(path, open_folders, listing)
        else:
            listing.skipped.append(path)


def _can_enter(path: Path, open_folders: list[Path]) -> bool:
    """A link that leads back to a folder being listed would never end."""
    if not os.path.isdir(path) or not os.access(path, os.R_OK | os.X_OK):
        return False
    target = path.resolve()
    return not any(folder.is_relative_to(target) for folder in open_folders)
