"""Reading pages with DeepSeek-OCR-2."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from triptych.bulk.ordered import in_order
from triptych.client import Client
from triptych.documents import Page
from triptych.results import Generation
from triptych_contract.errors import TriptychError

PROMPT = "<image>\n<|grounding|>Convert the document to markdown."
# The makers' rule against loops: the n-gram's size, and its window for an image and for a PDF.
_NGRAM = 20
_IMAGE_WINDOW = 90
_PDF_WINDOW = 50
# A region's label and its box. One that the token limit cut short has no end.
_REGION = re.compile(r"<\|ref\|>[^<]*(<\|/ref\|>(<\|det\|>[^<]*(<\|/det\|>\n?|\Z))?|\Z)")


def as_markdown(text: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", _REGION.sub("", text)).strip()


def read_pages(
    client: Client, model: str, pages: Iterable[Page], concurrency: int, **options: Any
) -> Iterator[tuple[Page, Generation | TriptychError]]:
    """In the pages' order."""

    def drawn(page: Page) -> tuple[Page, bytes | TriptychError]:
        try:
            return page, page.read()
        except TriptychError as error:
            return page, error

    def ask(item: tuple[Page, bytes | TriptychError]) -> tuple[Page, Generation | TriptychError]:
        page, file = item
        if isinstance(file, TriptychError):
            return page, file
        window = _PDF_WINDOW if page.from_pdf else _IMAGE_WINDOW
        rule: dict[str, Any] = {"no_repeat_ngram_size": _NGRAM, "no_repeat_window": window}
        try:
            return page, client.generate(model, image=file, fit_max_tokens=True, **rule | options)
        except TriptychError as error:
            return page, error

    return in_order(ask, map(drawn, pages), concurrency)
