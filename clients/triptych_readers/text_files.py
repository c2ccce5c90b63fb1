"""Reading text files and pipes however they were saved."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from triptych_contract.errors import TriptychError, quote
from triptych_readers.encodings import WINDOWS_1252, encoding_of
from triptych_readers.image_files import starts_as_image
from triptych_readers.notes import Tell, tell_nobody

NOT_DECODED = "not in the file's encoding; save the file as UTF-8"
_BLOCK_BYTES = 2**16
# Stands for bytes that do not decode. No text holds a lone surrogate, so only their line is lost.
_UNDECODED = "\udcff"
_NOT_ASCII_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]\S*")
_OTHER_FILES = {
    b"PK\3\4": "a workbook or an archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it",
    b"%PDF-": "a PDF; `triptych ocr` reads those as its arguments",
    b"PAR1\x15": "a Parquet file; save it as CSV or JSON Lines",
}


def _mark_undecoded(error: Any) -> tuple[str, int]:
    return _UNDECODED, error.end


# Python's own "surrogateescape" raises on a damaged UTF-16 or UTF-32 file.
codecs.register_error("triptych.mark", _mark_undecoded)


def has_undecoded_bytes(text: str) -> bool:
    return _UNDECODED in text


def read_text(path: Path, tell: Tell = tell_nobody) -> str:
    """The whole file, which is refused if any line of it does not decode."""
    lines = list(read_lines(path, tell))
    for number, line in enumerate(lines, 1):
        if has_undecoded_bytes(line):
            raise TriptychError(f"{path}, line {number}: this is {NOT_DECODED}")
    return "".join(lines)


def read_lines(path: Path, tell: Tell) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            yield from decode_lines(file, str(path), tell)
    except OSError as error:
        raise TriptychError(f"cannot read {path}: {error.strerror}") from error


def decode_lines(stream: Any, name: str, tell: Tell) -> Iterator[str]:
    """A binary stream's lines as they arrive. Every kind of line end reads as a line feed."""
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished = ""
    for text in _decode(_blocks(stream, name), name, tell):
        *lines, unfinished = (unfinished + line_ends.decode(text)).split("\n")
        yield from (f"{line}\n" for line in lines)
    if last_line := unfinished + line_ends.decode("", final=True):
        yield last_line


def _blocks(stream: Any, name: str) -> Iterator[bytes]:
    """As much as has arrived, with the rest of its last line."""
    is_first = True
    while block := stream.read1(_BLOCK_BYTES):
        if not block.endswith(b"\n"):
            block += stream.readline(_BLOCK_BYTES)
        if is_first:
            _refuse_other_files(block, name)
            is_first = False
        yield block


def _decode(blocks: Iterator[bytes], name: str, tell: Tell) -> Iterator[str]:
    """The first block that is not ASCII decides, since a file's first `£` may come late."""
    for block in blocks:
        is_plain = block.isascii() and b"\0" not in block
        encoding = "ascii" if is_plain else encoding_of(block, name)
        if encoding == "ascii":
            yield block.decode("ascii")
            continue
        if encoding == WINDOWS_1252:
            words = _NOT_ASCII_WORD.findall(block.decode(encoding, "replace"))
            tell(
                f"{name} is read as Windows-1252, as in {quote(' '.join(words[:3]))}; "
                "if that is wrong, save it as UTF-8"
            )
        yield from codecs.iterdecode(chain([block], blocks), encoding, "triptych.mark")


def _refuse_other_files(opening: bytes, name: str) -> None:
    if starts_as_image(opening):
        raise TriptychError(f"{name} is a picture, not text; give a picture's path with --image")
    for signature, what in _OTHER_FILES.items():
        if opening.startswith(signature):
            raise TriptychError(f"{name} is {what}")
