"""`triptych score`: how well documents match a query."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from triptych.bulk.columns import DOCUMENTS
from triptych.bulk.rows import Row
from triptych.bulk.writing import Result
from triptych.cli.options import (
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
    refuse_file_names,
)
from triptych.cli.score_options import Activation, Method
from triptych.client import Client
from triptych_contract.errors import TriptychError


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

    bulk = Bulk(file=input_file, kind=kind, column=column, out=out, as_json=as_json)
    with Client(url, api_key=api_key) as client:
        source = bulk.source([Row(one) for one in documents], client, model, DOCUMENTS)
        bulk.run(source, client.model(model), ask, (model, query, image, options))
