"""Reading pages with DeepSeek-OCR-2."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from triptych.client import Client
from triptych.documents import Page
from triptych.results import Generation
from triptych_contract.errors import TriptychError

PROMPT = "<image>\n<|grounding|>Convert the document to markdown."
# The makers' rule against loops: the n-gram's size, and its window for an image and for a PDF.
_NGRAM, _IMAGE_WINDOW, _PDF_WINDOW = 20, 90, 50
# A region's label and its box. One that the token limit cut short has no end.
_REGION = re.compile(r"<\|ref\|>[^<]*(<\|/ref\|>(<\|det\|>[^<]*(<\|/det\|>\n?|\Z))?|\Z)")


def as_markdown(text: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", _REGION.sub("", text)).strip()


def read_pages(
    client: Client, model: str, pages: Iterable[Page], concurrency: int, **options: Any
) -> Iterator[tuple[Page, Generation | TriptychError]]:
    """In the pages' order. Only a few more than `concurrency` are in memory at once."""

    def ask(page: Page, file: bytes) -> Generation:
        window = _PDF_WINDOW if page.from_pdf else _IMAGE_WINDOW
        rule: dict[str, Any] = {"no_repeat_ngram_size": _NGRAM, "no_repeat_window": window}
        return client.generate(model, image=file, fit_max_tokens=True, **rule | options)

    def oldest() -> tuple[Page, Generation | TriptychError]:
        page, answer = sent.popleft()
        try:
            return page, answer.result() if isinstance(answer, Future) else answer
        except TriptychError as error:
            return page, error

    sent: deque[tuple[Page, Future[Generation] | TriptychError]] = deque()
    pool = ThreadPoolExecutor(concurrency)
    try:
        for page in pages:
            try:
                sent.append((page, pool.submit(ask, page, page.read())))
            except TriptychError as error:
                sent.append((page, error))
            if len(sent) >= 2 * concurrency:
                yield oldest()
        while sent:
            yield oldest()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
