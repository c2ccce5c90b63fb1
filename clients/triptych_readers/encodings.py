"""Which encoding a text file's bytes are in."""

import chardet

from triptych_contract.errors import TriptychError

WINDOWS_1252 = "cp1252"
_VOTING_LINES = 32
_UNICODE = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be"),
)
# Bytes never prove a code page, so the others are known only in order to be refused.
_OTHER_CODE_PAGES = (
    *("cp874", "cp932", "gb18030", "cp949", "big5"),
    *("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("mac-roman", "cp850"),  # Excel's CSV for Macintosh and for MS-DOS.
)
# In chardet's confidence. Short Western texts were seen to put another code page 0.03 ahead.
_CLEAR_LEAD = 0.05


def encoding_of(sample: bytes, name: str) -> str:
    """A form of Unicode, or else Windows-1252. `name` is the file's, for messages."""
    encoding, lead = _detect(sample)
    if encoding in _UNICODE:
        return encoding
    # A damaged line must not make a UTF-8 file pass for Windows-1252, nor a lucky line the reverse.
    lines = [line for line in sample.splitlines() if not line.isascii()][:_VOTING_LINES]
    num_in_utf_8 = sum(_detect(line)[0] == "utf-8" for line in lines)
    if lines and 2 * num_in_utf_8 >= len(lines):
        return "utf-8"
    if encoding is None:
        raise TriptychError(f"{name} is not text; save it as UTF-8")
    if lead > _CLEAR_LEAD:
        raise TriptychError(f"{name} seems to be in the code page {encoding}; save it as UTF-8")
    return "ascii" if sample.isascii() else WINDOWS_1252


def _detect(sample: bytes) -> tuple[str | None, float]:
    """The likeliest encoding, or None for binary data; and its lead over Windows-1252."""
    candidates = [*_UNICODE, WINDOWS_1252, *_OTHER_CODE_PAGES]
    found = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=candidates, compat_names=False
    )
    confidences = {one["encoding"]: one["confidence"] for one in found}
    return found[0]["encoding"], found[0]["confidence"] - confidences.get(WINDOWS_1252, 0)
