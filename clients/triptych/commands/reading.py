"""ocr."""

import html
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from triptych import ocr as reading
from triptych.client import Client
from triptych.commands.options import Input, Json, Url, texts_from
from triptych.documents import Page, pages_of
from triptych.progress import counting, say
from triptych.results import Generation
from triptych_contract.errors import TriptychError


def ocr(
    files: Annotated[list[str] | None, Argument(help="Images and PDFs.")] = None,
    model: Annotated[str | None, Option(help="Default: the server's one page reader.")] = None,
    out: Annotated[Path | None, Option(help="Default: standard output.")] = None,
    url: Url = "localhost:8001",
    input_file: Input = None,
    prompt: Annotated[
        str, Option(show_default=False, help="Default: to Markdown.")
    ] = reading.PROMPT,
    max_tokens: Annotated[int, Option(min=1, help="A page's, if the context has room.")] = 8192,
    dpi: Annotated[int, Option(min=18, max=1200, help="For a PDF's pages.")] = 144,
    concurrency: Annotated[int, Option(min=1, max=256, help="Pages at once.")] = 8,
    as_json: Json = False,
) -> None:
    """Read pages as Markdown, in their order. Exits 1 if any page failed.

    Example: triptych ocr report.pdf scan.png --out report.md
    """
    paths = [Path(name).expanduser() for name in texts_from(files or [], input_file)]
    if not paths:
        raise TriptychError("give images or PDFs, as arguments or listed in --input")
    if out and out.exists() and any(one.exists() and out.samefile(one) for one in paths):
        raise TriptychError(f"--out would overwrite {out}, which is to be read")
    pages, failed = [page for path in paths for page in pages_of(path, dpi)], 0
    with Client(url) as client, ExitStack() as stack:
        name = _page_reader(client, model)
        output = stack.enter_context(out.open("w", encoding="utf-8")) if out else None
        advance = stack.enter_context(counting("Reading pages", len(pages)))
        answers = reading.read_pages(
            client, name, pages, concurrency, prompt=prompt, max_tokens=max_tokens
        )
        for index, (page, answer) in enumerate(answers):
            if isinstance(answer, TriptychError):
                failed += 1
                say(f"error: {page}: {answer}")
            elif answer.finish_reason == "length":
                say(f"warning: {page}: cut short after {answer.num_output_tokens} tokens")
            text = _json(page, answer) if as_json else "\n" * bool(index) + _markdown(page, answer)
            print(text, file=output, flush=True)
            advance(1)
    if failed:
        say(f"{failed} of {len(pages)} pages failed")
        raise Exit(1)


def _page_reader(client: Client, wanted: str | None) -> str:
    names = [one.name for one in client.models() if "ocr" in one.tasks]
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    if names:
        raise TriptychError(f"--model must be one that reads pages: {', '.join(names)}")
    raise TriptychError("no model there reads pages; serve deepseek-ai/DeepSeek-OCR-2")


def _markdown(page: Page, answer: Generation | TriptychError) -> str:
    if isinstance(answer, TriptychError):
        return f"<!-- Not read: {html.escape(' '.join(str(page).split()))} -->"
    return reading.as_markdown(answer.text)


def _json(page: Page, answer: Generation | TriptychError) -> str:
    place = {"file": str(page.file), "page": page.number or 1}
    if isinstance(answer, TriptychError):
        return json.dumps(place | {"error": str(answer)})
    texts = {"markdown": reading.as_markdown(answer.text), "text": answer.text}
    return json.dumps(place | texts | {"finish_reason": answer.finish_reason})
