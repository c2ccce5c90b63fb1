"""classify, score and rerank: requests to a running server."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Exit, Option

from triptych.bulk.columns import DOCUMENTS, PAIRS
from triptych.bulk.rows import Row
from triptych.bulk.writing import Result
from triptych.client import Client
from triptych.commands.options import (
    ApiKey,
    Bulk,
    Column,
    Format,
    Json,
    Model,
    Out,
    Rows,
    Truncate,
    Url,
    inputs_of,
    paired,
    refuse_file_names,
)
from triptych.progress import one_line, say
from triptych.renaming import renamed
from triptych.results import Classification
from triptych_contract.errors import InvalidRequest, TriptychError

Texts = Annotated[list[str] | None, Argument()]
Method = Annotated[str | None, Option(help="cross, cosine or maxsim. Default: the checkpoint's.")]
Activation = Annotated[bool, Option(help="Apply the softmax or sigmoid that the checkpoint names.")]


def classify(
    model: Model,
    texts: Texts = None,
    pair: Annotated[list[str] | None, Option(help="A second text. Repeatable.")] = None,
    image: Annotated[list[Path] | None, Option(help="Repeatable; paired with the texts.")] = None,
    url: Url = "localhost:8001",
    api_key: ApiKey = None,
    input_file: Rows = None,
    activation: Activation = True,
    truncate: Truncate = None,
    as_json: Json = False,
    out: Out = None,
    column: Column = None,
    kind: Format = None,
) -> None:
    """Print each text's likeliest class, or with a token classifier each token's.

    Example: triptych classify --model bert-base-NER "Ada lives in London"
    """
    options: dict[str, Any] = {"activation": None if activation else False, "truncate": truncate}

    def result(row: Row, found: list[Classification]) -> Result:
        fields = map(dataclasses.asdict, found)
        records = [
            {k: v for k, v in one.items() if v is not None and k != "index"} for one in fields
        ]
        if len(found) == 1 and (one := found[0]).span is None:
            return Result(
                records,
                [f"{one_line(one.label)}\t{one.score:.4f}"],
                np.array(one.scores, np.float32),
            )
        words = [(one, (row.text or "")[slice(*one.span or (0, 0))]) for one in found]
        lines = [
            f"{one_line(word)}\t{one_line(one.label)}\t{one.score:.4f}"
            for one, word in words
            if word
        ]
        return Result(records, lines, numbered=True)

    def ask(rows: Sequence[Row], export_id: str) -> list[Result]:
        found: list[list[Classification]] = [[] for _ in rows]
        for one in client.classify(model, export_id=export_id, **inputs_of(rows), **options):
            found[one.index].append(one)
        return list(map(result, rows, found))

    refuse_file_names(pair or ())
    bulk = Bulk(input_file, kind, column, out, as_json)
    with Client(url, api_key=api_key) as client:
        source = bulk.source(paired(texts, image), client, model, PAIRS)
        if pair:
            if len(firsts := list(source)) not in (1, len(pair)):
                raise TriptychError(f"there are {len(pair)} of --pair for {len(firsts)} items")
            source = [
                dataclasses.replace(firsts[n % len(firsts)], pair=one) for n, one in enumerate(pair)
            ]
        bulk.run(source, client.model(model), ask, ("classify", model, options))


def score(
    model: Model,
    texts: Annotated[list[str] | None, Argument(help="The query, then the documents.")] = None,
    image: Annotated[Path | None, Option(help="The query, in place of a text.")] = None,
    url: Url = "localhost:8001",
    api_key: ApiKey = None,
    input_file: Rows = None,
    method: Method = None,
    activation: Activation = True,
    truncate: Truncate = None,
    as_json: Json = False,
    out: Out = None,
    column: Column = None,
    kind: Format = None,
) -> None:
    """Print how well each document matches a query, in their order.

    A table may have a query and a document in each row, and a folder's images are each scored
    against one text.

    Example: triptych score --model ms-marco-MiniLM-L6-v2 "capital of France" "Paris" "Bananas"
    """
    query, *documents = [None, *(texts or [])] if image or not texts else texts
    refuse_file_names([query])
    options: dict[str, Any] = {
        "task": "score",
        "score_method": method,
        "activation": None if activation else False,
        "truncate": truncate,
    }

    def ask(rows: Sequence[Row], export_id: str) -> list[Result]:
        inputs = inputs_of(rows)
        if query is not None and "image" in inputs:
            inputs["text_pair"] = [query] * len(rows)
        elif query is not None or image:
            seconds = inputs.get("text_pair") or inputs.get("texts")
            inputs = {"texts": query, "image": image, "text_pair": seconds}
        elif "text_pair" not in inputs:
            if inputs.keys() != {"texts", "image"}:
                raise TriptychError(
                    "give a query, or a table with a query and a document in each row"
                )
            inputs["text_pair"] = inputs.pop("texts")
        scores = client.encode(model, export_id=export_id, **inputs, **options).output[:, 0]
        return [Result([{"score": float(one)}], [f"{one:.6g}"], np.array(one)) for one in scores]

    bulk = Bulk(input_file, kind, column, out, as_json)
    with Client(url, api_key=api_key) as client:
        source = bulk.source([Row(one) for one in documents], client, model, DOCUMENTS)
        bulk.run(source, client.model(model), ask, (model, query, image, options))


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
    bulk = Bulk(input_file, kind, column, None, as_json)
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

    def numbered(found: re.Match[str]) -> str:
        return f"document {indices[int(found[1] or 0)]}"

    try:
        yield
    except InvalidRequest as error:
        message = re.sub(r"\btext_pair\b(?:\[(\d+)\])?", numbered, str(error))
        raise InvalidRequest(renamed(message, {"text_input": "the query"})) from None
