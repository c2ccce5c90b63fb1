"""Reading text files and pipes however they were saved."""

import codecs
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triptych_contract.errors import TriptychError
from triptych_contract.image_files import starts_as_image

NOT_DECODED = "not UTF-8, UTF-16, UTF-32 or Windows-1252; save the file as UTF-8"
_OPENING_BYTES = 2**16
# Bytes that do not decode are kept as lone surrogates. No text holds those, so only their own
# line is lost.
_UNDECODED = re.compile("[\udc00-\udcff]")
# A line that has one of these beside such bytes is damaged UTF-8, and not a code page's text.
_UTF_8_LETTER = re.compile("[^\x00-\x7f\udc00-\udcff]")
# Another code page's text: a whole word of such bytes, or what in Windows-1252 would be a
# superscript or an inverted question mark inside a word.
_NOT_WESTERN = re.compile("[\udc80-\udcff]{4}|[a-z][\udcb3\udcb9\udcbf][a-z]")
_OTHER_FILES = {
    b"PK\3\4": "a workbook or an archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it",
    b"%PDF-": "a PDF; `triptych ocr` reads those as its arguments",
    b"PAR1\x15": "a Parquet file; save it as CSV or JSON Lines",
}


def _mark_undecoded(error: Any) -> tuple[str, int]:
    return "\udcff", error.end


# Python's own "surrogateescape" raises on a damaged UTF-16 or UTF-32 file.
codecs.register_error("triptych.mark", _mark_undecoded)


def has_undecoded_bytes(text: str) -> bool:
    return _UNDECODED.search(text) is not None


def read_text(path: Path) -> str:
    """The whole file, which is refused if any line of it does not decode."""
    lines = list(read_lines(path))
    for number, line in enumerate(lines, 1):
        if has_undecoded_bytes(line):
            raise TriptychError(f"{path}, line {number}: this is {NOT_DECODED}")
    return "".join(lines)


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            yield from decode_lines(file, str(path))
    except OSError as error:
        raise TriptychError(f"cannot read {path}: {error.strerror}") from error


def decode_lines(stream: Any, name: str) -> Iterator[str]:
    """A binary stream's lines as they arrive. Every kind of line end reads as a line feed."""
    buffered = io.BufferedReader(stream, _OPENING_BYTES) if stream.seekable() else stream
    opening = buffered.peek(_OPENING_BYTES)
    _refuse_other_files(opening, name)
    if wide_encoding := _wide_encoding(opening):
        yield from io.TextIOWrapper(buffered, wide_encoding, "triptych.mark")
        return
    may_be_windows_1252 = not _is_another_code_page(opening)
    # Each line is decided alone, since a file's first `£` may come long after its opening.
    for line in io.TextIOWrapper(buffered, "utf-8-sig", "surrogateescape"):
        if may_be_windows_1252 and has_undecoded_bytes(line) and not _UTF_8_LETTER.search(line):
            yield line.encode("utf-8", "surrogateescape").decode("cp1252", "surrogateescape")
        else:
            yield line


def _refuse_other_files(opening: bytes, name: str) -> None:
    if starts_as_image(opening):
        raise TriptychError(f"{name} is a picture, not text; give a picture's path with --image")
    for signature, what in _OTHER_FILES.items():
        if opening.startswith(signature):
            raise TriptychError(f"{name} is {what}")


def _is_another_code_page(opening: bytes) -> bool:
    """Almost any bytes decode as Windows-1252, so Russian or Japanese would be read as nonsense.

    charset-normalizer's verdict is not enough, since it also rejects Finnish and curly quotes.
    """
    from charset_normalizer import from_bytes

    if not _NOT_WESTERN.search(opening.decode("utf-8", "surrogateescape")):
        return False
    return from_bytes(opening, cp_isolation=["cp1252"]).best() is None


def _wide_encoding(opening: bytes) -> str | None:
    """UTF-16 or UTF-32, if that is what the file is in."""
    # Imported here, so that the contract loads with the standard library alone.
    from charset_normalizer import from_bytes
    from charset_normalizer.utils import identify_sig_or_bom

    marked, _ = identify_sig_or_bom(opening)
    if marked in ("utf_16", "utf_32"):
        return marked
    # Short ASCII can pass for Chinese in UTF-16, but only the latter has zero bytes in its line
    # ends.
    if b"\0" not in opening:
        return None
    # The opening may end inside a character, so it is cut after its last line feed.
    line_feed_at = opening.rfind(b"\n")
    sample = opening[: line_feed_at // 2 * 2 + 2] if line_feed_at >= 0 else opening
    candidates = ["utf_8", "utf_16_le", "utf_16_be"]
    best = from_bytes(sample, cp_isolation=candidates, threshold=math.inf).best()
    return best.encoding if best and best.encoding != "utf_8" else None
