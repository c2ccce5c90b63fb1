"""Which encoding a text file's bytes are in."""

import chardet

from triptych_contract.errors import TriptychError

WINDOWS_1252 = "cp1252"
_UNICODE = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be"),
)
# Bytes never prove a code page, so Windows' other ones are known only in order to be refused.
_OTHER_CODE_PAGES = (
    *("cp874", "cp932", "gb18030", "cp949", "big5"),
    *("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
)


def encoding_of(sample: bytes, name: str) -> str:
    """A form of Unicode, or else Windows-1252. `name` is the file's, for messages."""
    # A damaged line further down must not make a UTF-8 file pass for Windows-1252.
    first_line = next((line for line in sample.splitlines() if not line.isascii()), b"")
    if first_line and _detect(first_line)[0] == "utf-8":
        return "utf-8"
    encoding, is_sure = _detect(sample)
    if encoding is None:
        raise TriptychError(f"{name} is not text; save it as UTF-8")
    if encoding in _OTHER_CODE_PAGES and is_sure:
        raise TriptychError(f"{name} seems to be in the code page {encoding}; save it as UTF-8")
    if encoding in _UNICODE:
        return encoding
    return "ascii" if sample.isascii() else WINDOWS_1252


def _detect(sample: bytes) -> tuple[str | None, bool]:
    """The likeliest encoding, or None for binary data; and whether chardet stands by it."""
    candidates = [*_UNICODE, WINDOWS_1252, *_OTHER_CODE_PAGES]
    found = chardet.detect(sample, include_encodings=candidates, compat_names=False)
    return found["encoding"], found["confidence"] > chardet.MINIMUM_THRESHOLD
