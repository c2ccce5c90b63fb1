"""`triptych ocr`: pages as Markdown."""

import html
import io
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from triptych import ExportChanged, Overloaded, TimedOut, UnknownModel, Unreachable
from triptych import ocr as reading
from triptych.bulk.replacing import Replacement, refuse_to_overwrite
from triptych.cli.options import ApiKey, Input, Json, Url, texts_from
from triptych.client import Client
from triptych.documents import Page, pages_of
from triptych.progress import counting, say
from triptych.results import Generation, ModelInfo
from triptych_contract.errors import Cancelled, TriptychError

_SERVER_FAILURES = (Cancelled, ExportChanged, Overloaded, TimedOut, UnknownModel, Unreachable)


def ocr(
    files: Annotated[list[str] | None, Argument(help="Images and PDFs.")] = None,
    model: Annotated[str | None, Option(help="Default: the server's one page reader.")] = None,
    out: Annotated[Path | None, Option(help="Default: standard output.")] = None,
    url: Url = "localhost:8001",
    api_key: ApiKey = None,
    input_file: Input = None,
    prompt: Annotated[
        str, Option(show_default=False, help="Default: to Markdown.")
    ] = reading.PROMPT,
    max_tokens: Annotated[int, Option(min=1, help="A page's, within the context.")] = 8192,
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
    if out:
        refuse_to_overwrite(out, [*paths, input_file] if input_file else paths)
    replacement = Replacement(out) if out else None
    pages = [page for path in paths for page in pages_of(path, dpi)]
    failures: list[TriptychError] = []
    with Client(url, api_key=api_key) as client, ExitStack() as stack:
        reader = _page_reader(client, model)
        output = None
        if replacement:
            output = stack.enter_context(io.TextIOWrapper(replacement.open(), "utf-8"))
        advance = stack.enter_context(counting("Reading pages", len(pages)))
        answers = reading.read_pages(
            client,
            reader.name,
            pages,
            concurrency,
            prompt=prompt,
            max_tokens=max_tokens,
            export_id=reader.export_id,
        )
        for index, (page, answer) in enumerate(answers):
            if isinstance(answer, TriptychError):
                failures.append(answer)
                say(f"error: {page}: {answer}")
            elif answer.finish_reason == "length":
                say(f"warning: {page}: cut short after {answer.num_output_tokens} tokens")
            if index and not as_json:
                print(file=output)
            text = _json(page, answer) if as_json else _markdown(page, answer)
            print(text, file=output, flush=True)
            advance(1)
    if out and replacement:
        server_failed = any(isinstance(failure, _SERVER_FAILURES) for failure in failures)
        if out.is_file() and (server_failed or len(failures) == len(pages)):
            say(f"{out} is left as it was; this run's pages are in {replacement.partial}")
        else:
            replacement.commit()
    if failures:
        say(f"{len(failures)} of {len(pages)} pages failed")
        raise Exit(1)


def _page_reader(client: Client, wanted: str | None) -> ModelInfo:
    readers = {one.name: one for one in client.models() if "ocr" in one.tasks}
    if wanted is None and len(readers) == 1:
        (wanted,) = readers
    if wanted in readers:
        return readers[wanted]
    if readers:
        raise TriptychError(f"--model must be one that reads pages: {', '.join(readers)}")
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
