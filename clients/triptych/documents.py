"""The pages of image files and PDFs, one at a time."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from triptych.wire import image_bytes
from triptych_contract.errors import TriptychError

_POINTS_PER_INCH = 72
# A poster is rendered no larger than this. The model sees at most 4,608 pixels along a side.
_LONGEST_SIDE = 4608
_PDF_HEADER_WITHIN = 1024
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class Page:
    """`read` gives an image file or raises `TriptychError`. PDFium allows one thread only."""

    file: Path
    number: int | None
    read: Callable[[], bytes]
    from_pdf: bool = False

    def __str__(self) -> str:
        return str(self.file) if self.number is None else f"{self.file}, page {self.number}"


def pages_of(file: Path, dpi: int) -> list[Page]:
    """A file that cannot be opened is one page, which cannot be read."""
    try:
        with file.open("rb") as stream:
            start = stream.read(_PDF_HEADER_WITHIN)
        count = _count_frames(file) if start.startswith(_TIFF_MARKS) else 1
        if count > 1:
            return [Page(file, n + 1, partial(_read_frame, file, n)) for n in range(count)]
        if start.startswith(b"%PDF-") or (file.suffix.lower() == ".pdf" and b"%PDF-" in start):
            count = _count_pdf_pages(file)
            return [
                Page(file=file, number=n + 1, read=partial(_render, file, n, dpi), from_pdf=True)
                for n in range(count)
            ]
    except (OSError, TriptychError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        return [Page(file, None, partial(_refuse, reason))]
    return [Page(file, None, partial(image_bytes, file))]


def _refuse(reason: str) -> bytes:
    raise TriptychError(reason)


def _count_frames(file: Path) -> int:
    from PIL import Image

    try:
        with Image.open(file, formats=["TIFF"]) as image:
            return int(getattr(image, "n_frames", 1))
    except Exception as error:  # Decoders raise all sorts of things on a damaged file.
        raise TriptychError(f"the TIFF file is damaged ({error})") from error


def _read_frame(file: Path, index: int) -> bytes:
    from PIL import Image

    try:
        with Image.open(file, formats=["TIFF"]) as image:
            image.seek(index)
            return image_bytes(image)
    except Exception as error:
        raise TriptychError(f"the page is damaged ({error})") from error


def _count_pdf_pages(file: Path) -> int:
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(file) as document:
            return len(document)
    except pypdfium2.PdfiumError as error:
        raise TriptychError(f"the PDF cannot be opened: {error}") from error


def _render(file: Path, index: int, dpi: int) -> bytes:
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(file) as document:
            document.init_forms()  # Or filled fields would be blank.
            page = document[index]
            scale = min(dpi / _POINTS_PER_INCH, _LONGEST_SIDE / max(1, *page.get_size()))
            saved = io.BytesIO()
            page.render(scale).to_pil().save(saved, "PNG", compress_level=1)
    except (pypdfium2.PdfiumError, OSError, ValueError) as error:
        raise TriptychError(f"the page cannot be drawn: {error}") from error
    return saved.getvalue()
