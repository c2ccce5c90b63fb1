"""Telling whether an item has been embedded before: by its content, wherever it is now."""

import hashlib
import stat
from pathlib import Path

from triptych_contract.errors import InvalidItem

_HEX_DIGITS = 32


def text_digest(text: str) -> str:
    content = text.encode(errors="surrogatepass")
    return f"text:{hashlib.sha256(content).hexdigest()[:_HEX_DIGITS]}"


def image_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return f"image:{hashlib.file_digest(file, 'sha256').hexdigest()[:_HEX_DIGITS]}"
    except OSError as error:
        raise _unreadable(path, error) from error


def stamp_of(path: Path) -> str:
    """It changes when the file does. A photo tool can put back the mtime, but not the ctime."""
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error
    if not stat.S_ISREG(status.st_mode):
        raise InvalidItem(f"the image {path} is not a file")
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _unreadable(path: Path, error: Exception) -> InvalidItem:
    return InvalidItem(f"cannot read the image {path}: {getattr(error, 'strerror', error)}")
