"""generate and embed: requests to a running server."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from triptych.client import Client
from triptych.commands.options import Input, Json, Model, Truncate, Url, texts_from


def generate(
    model: Model,
    prompt: Annotated[str | None, Argument(help="May be left out with --image.")] = None,
    image: Path | None = None,
    url: Url = "localhost:8001",
    input_file: Input = None,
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
) -> None:
    """Continue a prompt or caption a picture, printing the text as it comes.

    Example: triptych generate --model starter --image dog.jpg
    """
    options: dict[str, Any] = {
        "image": image,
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
    }
    prompts: list[str | None] = [*texts_from([] if prompt is None else [prompt], input_file)]
    with Client(url) as client:
        for text in prompts or [None]:
            if as_json:
                fields = dataclasses.asdict(client.generate(model, text, **options))
                print(json.dumps({k: v for k, v in fields.items() if v is not None}), flush=True)
                continue
            for piece in client.stream(model, text, **options):
                print(piece.text, end="", flush=True)
            print()


def embed(
    model: Model,
    texts: Annotated[list[str] | None, Argument()] = None,
    image: Annotated[list[Path] | None, Option(help="Repeatable; paired with the texts.")] = None,
    url: Url = "localhost:8001",
    input_file: Input = None,
    pooling: Annotated[str | None, Option(help="cls, last, mean or all.")] = None,
    normalize: Annotated[
        bool | None, Option(help="Unit length. Default: the checkpoint's.")
    ] = None,
    dimensions: Annotated[int | None, Option(help="Cut a matryoshka model's vectors.")] = None,
    prompt_name: Annotated[str | None, Option(help="One of the checkpoint's prompts.")] = None,
    truncate: Truncate = None,
    as_json: Json = False,
) -> None:
    """Print a vector for each text or picture, one a line.

    Example: triptych embed --model starter "a red sign" "a yellow flower"
    """
    with Client(url) as client:
        encoding = client.encode(
            model,
            texts_from(texts or [], input_file) or None,
            image=image or None,
            task="embed",
            pooling=pooling,
            normalize=normalize,
            dimensions=dimensions,
            prompt_name=prompt_name,
            truncate=truncate,
        )
    for index, rows in enumerate(encoding.per_item()):
        if as_json:
            vector = (rows if pooling == "all" or len(rows) != 1 else rows[0]).tolist()
            tokens = encoding.num_input_tokens[index]
            print(json.dumps({"index": index, "embedding": vector, "num_input_tokens": tokens}))
        else:
            print("\n".join(" ".join(map(str, row)) for row in rows))
