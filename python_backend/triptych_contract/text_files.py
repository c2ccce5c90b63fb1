"""Reading text files however they were saved."""

import codecs
from pathlib import Path

from triptych_contract.errors import TriptychError


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its byte-order mark. Line ends become line feeds."""
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise TriptychError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise TriptychError(
            f"{path} is not UTF-8 (at byte {error.start}); save it as UTF-8"
        ) from error
