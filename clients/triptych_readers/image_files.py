"""Telling an image file from any other, without decoding it."""

import os
import re
from pathlib import Path

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".heic", ".heif", ".avif"),
}
# These start as a TIFF file does, but a TIFF decoder finds at most a thumbnail in them.
_CAMERA_RAW_SUFFIXES = {".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".sr2", ".srw"}
_SIGNATURE = re.compile(
    rb"""
      \xff\xd8\xff                                # JPEG and MPO
    | \x89PNG
    | GIF8[79]a
    | RIFF....WEBP
    | BM....\x00{4}
    | II[*+]\x00 | MM\x00[*+]                     # TIFF
    | ....ftyp(heic|heix|mif1|msf1|avif|avis)
    """,
    re.VERBOSE | re.DOTALL,
)
_SIGNATURE_BYTES = 12


def starts_as_image(content: bytes) -> bool:
    return _SIGNATURE.match(content) is not None


def is_image_file(path: Path) -> bool:
    """Goes by the name, so that a damaged image still counts, or else by the first bytes."""
    suffix = path.suffix.lower()
    # Unlike Path.is_file, this does not raise on a text that is too long to be a path.
    if not os.path.isfile(path) or suffix in _CAMERA_RAW_SUFFIXES:
        return False
    if suffix in _SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return starts_as_image(file.read(_SIGNATURE_BYTES))
    except OSError:
        return False
