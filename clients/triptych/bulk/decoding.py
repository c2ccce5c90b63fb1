"""A file or a pipe as lines of text, however it was saved."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

from triptych_contract.errors import TriptychError

STDIN = Path("-")
# Stands for bytes that do not decode. No text can hold it, so only their own row fails.
UNDECODED = "\udcff"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FILES = {
    b"PK\3\4": "a workbook or an archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it",
    b"%PDF-": "a PDF; `triptych ocr` reads those",
    b"PAR1\x15": "a Parquet file; save it as CSV or JSON Lines",
}


def _mark(error: Any) -> tuple[str, int]:
    return UNDECODED, error.end


codecs.register_error("triptych.mark", _mark)


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """Every kind of line end reads as a line feed."""
    try:
        stream: Any = nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb")
    except OSError as error:
        raise TriptychError(f"cannot read {path}: {error.strerror}") from error
    with stream as source:
        raw = source if hasattr(source, "peek") else io.BufferedReader(source)
        start = raw.peek(256)[:256]
        for mark, what in _OTHER_FILES.items():
            if start.startswith(mark):
                raise TriptychError(f"{path} is {what}")
        yield io.TextIOWrapper(raw, _encoding(start), "triptych.mark")


def _encoding(start: bytes) -> str:
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    # UTF-16 with no mark shows in its high halves: control codes, for the commoner alphabets.
    for name, halves in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if 2 * sum(byte < 9 for byte in halves) > len(halves) > 1:
            return name
    return "utf-8-sig"
