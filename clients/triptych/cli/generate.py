"""`triptych generate`: text from prompts and pictures."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from triptych.bulk.reading import holds_images
from triptych.bulk.rows import Row
from triptych.bulk.writing import Result
from triptych.cli.options import (
    ApiKey,
    Bulk,
    Column,
    Detail,
    Format,
    Json,
    Model,
    Out,
    Rows,
    Truncate,
    Url,
    refuse_file_names,
)
from triptych.client import Client
from triptych_contract.errors import TriptychError


def generate(
    model: Model,
    prompt: Annotated[str | None, Argument(help="May be left out with --image.")] = None,
    image: Annotated[list[Path] | None, Option(help="Repeatable; all go into one prompt.")] = None,
    detail: Detail = None,
    url: Url = "localhost:8001",
    api_key: ApiKey = None,
    input_file: Rows = None,
    max_tokens: int | None = None,
    temperature: Annotated[float | None, Option(help="Greedy unless above 0.")] = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    repetition_penalty: float | None = None,
    num_beams: Annotated[int | None, Option(help="Search with this many beams.")] = None,
    length_penalty: Annotated[float | None, Option(help="Higher favours longer beams.")] = None,
    stop: Annotated[list[str] | None, Option(help="A stop string. Repeatable.")] = None,
    truncate: Truncate = None,
    as_json: Json = False,
    out: Out = None,
    column: Column = None,
    kind: Format = None,
    chat: Annotated[bool, Option("--chat", help="Send the text as a user's message.")] = False,
    concurrency: Annotated[int, Option(min=1, max=1024, help="Rows at once.")] = 16,
) -> None:
    """Continue prompts or caption pictures. A single answer is printed as it comes.

    With a folder of images, PROMPT is asked of each. With a file, --image is shown with each row.

    Example: triptych generate --model starter --image dog.jpg
    """
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "seed": seed,
        "repetition_penalty": repetition_penalty,
        "num_beams": num_beams,
        "length_penalty": length_penalty,
        "stop_words": stop or None,
        "truncate": truncate,
        "detail": detail,
    }
    if out and out.suffix.lower() == ".npy":
        raise TriptychError("text cannot go into a .npy file; use .jsonl")
    bulk = Bulk(file=input_file, kind=kind, column=column, out=out, as_json=as_json)
    refuse_file_names([prompt])
    of_images = input_file is not None and holds_images(input_file)
    if of_images and image is not None:
        raise TriptychError("give the pictures with --image or with --input, not both")
    alone = (prompt is not None and not of_images) or (image is not None and input_file is None)

    def arguments(row: Row) -> dict[str, Any]:
        text = prompt if row.text is None else row.text
        asked = (
            {"messages": [{"role": "user", "content": text or ""}]} if chat else {"prompt": text}
        )
        return {"image": row.image or image, **asked, **options}

    def ask(rows: Sequence[Row], export_id: str) -> list[Result]:
        answer = client.generate(model, export_id=export_id, **arguments(rows[0]))
        # A row has an index of its own, and should not depend on what the cache held.
        given = {**dataclasses.asdict(answer), "index": None, "num_cached_tokens": None}
        fields = {name: value for name, value in given.items() if value is not None}
        return [Result([fields], [answer.text])]

    with Client(url, api_key=api_key) as client:
        # A row has one picture, which its result names. `arguments` adds several.
        given = [Row(prompt, image[0] if image and len(image) == 1 else None)] if alone else []
        source = bulk.source(given, client, model)
        if not alone or out or as_json:
            command = ("generate", model, arguments(Row()))
            return bulk.run(source, client.model(model), ask, command, 1, concurrency)
        for piece in client.stream(model, **arguments(Row())):
            print(piece.text, end="", flush=True)
        return print()
