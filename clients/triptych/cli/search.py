"""`triptych search`: the rows of an index that are most like a text or a picture."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from triptych.bulk.reading import names_an_image
from triptych.bulk.replacing import refuse_to_overwrite
from triptych.cli.options import ApiKey, Json, Truncate, Url
from triptych.client import Client
from triptych.progress import one_line, say
from triptych_contract.errors import TriptychError, quote

if TYPE_CHECKING:
    from triptych.index.searching import Hit, Query


def search(
    file: Annotated[Path, Argument(metavar="FILE", help="An index from `triptych embed`.")],
    text: Annotated[str | None, Argument(help="The query.")] = None,
    image: Annotated[Path | None, Option(help="The query, in place of a text.")] = None,
    model: Annotated[str | None, Option(help="The export's NAME. Default: the index's.")] = None,
    url: Url = "localhost:8001",
    api_key: ApiKey = None,
    top: Annotated[int, Option(min=1, help="Print the best so many.")] = 10,
    as_json: Json = False,
    sheet: Annotated[
        Path | None, Option(help="Also draw the results in this .jpg, .png or .webp file.")
    ] = None,
    reranker: Annotated[
        str | None, Option("--rerank", metavar="MODEL", help="Score the best rows again with it.")
    ] = None,
    candidates: Annotated[int, Option(min=1, help="How many rows the reranker reads.")] = 50,
    method: Annotated[
        str | None, Option(help="cosine, to use a model that was not trained to compare.")
    ] = None,
    prompt_name: Annotated[
        str | None, Option(help="The query's prompt. Default: query, if the checkpoint has it.")
    ] = None,
    truncate: Truncate = None,
) -> None:
    """Print the rows of an index that are most like a text or a picture, best first.

    Example: triptych search photos.parquet "a dog on a beach" --top 5 --sheet dogs.jpg
    """
    from triptych.index.reading import open_index
    from triptych.index.reranking import rerank
    from triptych.index.searching import embed_query, nearest
    from triptych.index.sheet import Sheet

    query = _query(text, image)
    if method not in (None, "cosine"):
        raise TriptychError(f"--method takes only cosine here, not {quote(method)}")
    contact_sheet = Sheet(sheet) if sheet else None
    with open_index(file) as index, Client(url, api_key=api_key) as client:
        if sheet and sheet.exists() and index.lists_image(sheet):
            raise TriptychError(f"--sheet would overwrite {sheet}, which is a picture of the index")
        info = client.model(model or index.facts.model)
        second = client.model(reranker) if reranker else None
        vector = embed_query(client, info, index, query, prompt_name=prompt_name, truncate=truncate)
        if not info.compares and not method:
            raise _untrained(info.name, "an embedding model")
        if second and not second.ranks and not method:
            raise _untrained(second.name, "a reranker")
        found = nearest(index, vector, max(top, candidates) if second else top)
        hits = found
        if second:
            hits = rerank(client, second, query, found, None if second.ranks else method)

    best = hits[:top]
    if sheet:
        pictures = [image, *(hit.entry.image for hit in found)]
        refuse_to_overwrite(sheet, [file, *filter(None, pictures)], "--sheet")
    for hit in best:
        print(_as_json(hit, is_reranked=second is not None) if as_json else _as_line(hit))
    if contact_sheet and best:
        contact_sheet.write(best)
    if len(hits) < len(found):
        say(f"{len(found) - len(hits)} of {len(found)} rows could not be reranked")
        raise Exit(1)


def _query(text: str | None, image: Path | None) -> "Query":
    if image and text is not None:
        raise TriptychError("give the query as a text or with --image, not both")
    if image:
        return image
    if text is None or not text.strip():
        raise TriptychError("give a query: a text after the index, or a picture with --image")
    if names_an_image(text):
        raise TriptychError(f"{quote(text)} is a picture, not a text; give it with --image")
    return text


def _untrained(model: str, better: str) -> TriptychError:
    return TriptychError(
        f"{model} was not trained to compare, so its ranking would mean little; use {better}, or "
        "to compare its vectors anyway, pass --method cosine"
    )


def _as_json(hit: "Hit", is_reranked: bool) -> str:
    entry = hit.entry
    values = {
        "index": entry.index,
        "score": hit.score,
        "cosine": hit.cosine if is_reranked else None,
        "line": entry.line,
        "image": entry.image and str(entry.image),
        "text": entry.text,
        "columns": entry.columns,
    }
    return json.dumps({name: value for name, value in values.items() if value is not None})


def _as_line(hit: "Hit") -> str:
    entry = hit.entry
    cells = [f"{hit.score:.4f}", *(str(one) for one in (entry.image, entry.text) if one)]
    for name, value in entry.columns.items():
        # The text's own column is among them, unless it is named `text`.
        if value not in (None, "", entry.text):
            shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            cells.append(f"{name}={shown}")
    return "\t".join(map(one_line, cells))
