"""classify, score and rerank: requests to a running server."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from triptych.client import Client
from triptych.commands.options import Input, Json, Model, Truncate, Url, texts_from
from triptych.progress import one_line
from triptych_contract.errors import TriptychError

Texts = Annotated[list[str] | None, Argument()]
Method = Annotated[str | None, Option(help="cross, cosine or maxsim. Default: the checkpoint's.")]
Activation = Annotated[bool, Option(help="Apply the softmax or sigmoid that the checkpoint names.")]


def classify(
    model: Model,
    texts: Texts = None,
    pair: Annotated[list[str] | None, Option(help="A second text. Repeatable.")] = None,
    image: Annotated[list[Path] | None, Option(help="Repeatable; paired with the texts.")] = None,
    url: Url = "localhost:8001",
    input_file: Input = None,
    activation: Activation = True,
    truncate: Truncate = None,
    as_json: Json = False,
) -> None:
    """Print each text's likeliest class, or with a token classifier each token's.

    Example: triptych classify --model bert-base-NER "Ada lives in London"
    """
    items = texts_from(texts or [], input_file)
    with Client(url) as client:
        found = client.classify(
            model,
            items or None,
            image=image or None,
            text_pair=pair or None,
            activation=None if activation else False,
            truncate=truncate,
        )
    for one in found:
        if as_json:
            print(json.dumps({k: v for k, v in dataclasses.asdict(one).items() if v is not None}))
        elif one.span is None:
            print(f"{one.label}\t{one.score:.4f}")
        elif word := items[one.index][slice(*one.span)]:
            print(f"{one.index}\t{one_line(word)}\t{one.label}\t{one.score:.4f}")


def score(
    model: Model,
    texts: Annotated[list[str] | None, Argument(help="The query, then the documents.")] = None,
    image: Annotated[Path | None, Option(help="The query, in place of a text.")] = None,
    url: Url = "localhost:8001",
    input_file: Input = None,
    method: Method = None,
    activation: Activation = True,
    truncate: Truncate = None,
    as_json: Json = False,
) -> None:
    """Print how well each document matches a query, in their order.

    Example: triptych score --model ms-marco-MiniLM-L6-v2 "capital of France" "Paris" "Bananas"
    """
    query, documents = _query_and_documents(texts or [], input_file, image is None)
    with Client(url) as client:
        scores = client.score(
            model,
            query,
            documents,
            image=image,
            score_method=method,
            activation=None if activation else False,
            truncate=truncate,
        )
    for index, value in enumerate(scores.tolist()):
        print(json.dumps({"index": index, "score": value}) if as_json else f"{value:.6g}")


def rerank(
    model: Model,
    texts: Annotated[list[str] | None, Argument(help="The query, then the documents.")] = None,
    url: Url = "localhost:8001",
    input_file: Input = None,
    top_n: Annotated[int | None, Option(min=1, help="Print only the best so many.")] = None,
    method: Method = None,
    truncate: Truncate = None,
    as_json: Json = False,
) -> None:
    """Print the documents that match a query best first, each after its number and score.

    Example: triptych rerank --model ms-marco-MiniLM-L6-v2 "lost card" --input answers.txt --top-n 3
    """
    query, documents = _query_and_documents(texts or [], input_file, True)
    with Client(url) as client:
        ranked = client.rerank(
            model, query, documents, top_n=top_n, score_method=method, truncate=truncate
        )
    for one in ranked:
        plain = f"{one.index}\t{one.score:.6g}\t{one_line(one.document)}"
        print(json.dumps(dataclasses.asdict(one)) if as_json else plain)


def _query_and_documents(
    texts: list[str], file: Path | None, has_query: bool
) -> tuple[str | None, list[str]]:
    documents = texts_from(texts[has_query:], file)
    if not documents or (has_query and not texts):
        raise TriptychError("give a query, then documents as arguments or with --input")
    return texts[0] if has_query else None, documents
