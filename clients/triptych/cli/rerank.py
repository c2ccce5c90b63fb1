"""`triptych rerank`: documents in the order of their scores."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from typer import Argument, Exit, Option

from triptych.bulk.columns import DOCUMENTS
from triptych.bulk.rows import Row
from triptych.cli.options import (
    ApiKey,
    Bulk,
    Column,
    Format,
    Json,
    Model,
    Rows,
    Truncate,
    Url,
    refuse_file_names,
)
from triptych.cli.score_options import Method
from triptych.client import Client
from triptych.progress import one_line, say
from triptych.renaming import renamed
from triptych_contract.errors import InvalidItem, TriptychError


def rerank(
    model: Model,
    texts: Annotated[list[str] | None, Argument(help="The query, then the documents.")] = None,
    url: Url = "localhost:8001",
    api_key: ApiKey = None,
    input_file: Rows = None,
    top_n: Annotated[int | None, Option(min=1, help="Print only the best so many.")] = None,
    method: Method = None,
    truncate: Truncate = None,
    as_json: Json = False,
    column: Column = None,
    kind: Format = None,
) -> None:
    """Print the documents that match a query best first, each after its number and score.

    Example: triptych rerank --model ms-marco-MiniLM-L6-v2 "lost card" --input answers.txt --top-n 3
    """
    if not texts:
        raise TriptychError("give a query, then documents as arguments or with --input")
    query, *documents = texts
    refuse_file_names([query])
    bulk = Bulk(file=input_file, kind=kind, column=column, out=None, as_json=as_json)
    with Client(url, api_key=api_key) as client:
        source = bulk.source(list(map(Row, documents)), client, model, DOCUMENTS)
        rows = list(source)
        by_index: dict[int, str] = {}
        for index, row in enumerate(rows):
            document = row.pair or row.text
            if row.error or document is None:
                where = f"{source}, line {row.line}" if row.line else row.image
                say(f"error: {where}: {row.error or 'it has no text'}")
            else:
                by_index[index] = document
        if not by_index:
            raise TriptychError(f"{source} has no text in it")
        indices = list(by_index)
        with _naming_documents(indices):
            ranked = client.rerank(
                model,
                query,
                list(by_index.values()),
                top_n=top_n,
                score_method=method,
                truncate=truncate,
            )
    for found in ranked:
        one = dataclasses.replace(found, index=indices[found.index])
        plain = f"{one.index}\t{one.score:.6g}\t{one_line(one.document)}"
        print(json.dumps(dataclasses.asdict(one)) if as_json else plain)
    if len(by_index) < len(rows):
        say(f"{len(rows) - len(by_index)} of {len(rows)} rows failed")
        raise Exit(1)


@contextmanager
def _naming_documents(indices: Sequence[int]) -> Iterator[None]:
    """The server numbers the documents that it was sent, which leaves out the bad rows."""
    try:
        yield
    except InvalidItem as error:
        sent = error.index or 0
        document = f"document {indices[sent]}"
        message = str(error).replace(f"text_pair[{sent}]", document)
        names = {"text_input": "the query", "text_pair": document}
        raise InvalidItem(renamed(message, names), indices[sent]) from None
