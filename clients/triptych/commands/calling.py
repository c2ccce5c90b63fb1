"""generate and embed: requests to a running server."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from triptych.client import Client
from triptych.commands.options import Json
from triptych_contract.errors import TriptychError
from triptych_contract.text_files import read_text

Model = Annotated[str, Option(help="The export's NAME.")]
Url = Annotated[str, Option(metavar="HOST:GRPC_PORT")]
Input = Annotated[Path | None, Option("--input", help="A text file with one item a line.")]
Truncate = Annotated[int | None, Option(help="Keep this many tokens; -1 for as many as fit.")]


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
        "stop_words": stop or None,
        "truncate": truncate,
    }
    prompts: list[str | None] = [*_texts([] if prompt is None else [prompt], input_file)]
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
    normalize: Annotated[bool, Option(help="Scale to unit length.")] = True,
    truncate: Truncate = None,
    as_json: Json = False,
) -> None:
    """Print a vector for each text or picture, one a line.

    Example: triptych embed --model starter "a red sign" "a yellow flower"
    """
    with Client(url) as client:
        encoding = client.encode(
            model,
            _texts(texts or [], input_file) or None,
            image=image or None,
            task="embed",
            pooling=pooling,
            normalize=normalize,
            truncate=truncate,
        )
    for index, rows in enumerate(encoding.per_item()):
        if as_json:
            vector = (rows if pooling == "all" or len(rows) > 1 else rows[0]).tolist()
            tokens = encoding.num_input_tokens[index]
            print(json.dumps({"index": index, "embedding": vector, "num_input_tokens": tokens}))
        else:
            print("\n".join(" ".join(map(str, row)) for row in rows))


def _texts(arguments: list[str], file: Path | None) -> list[str]:
    if file is None:
        return arguments
    if arguments:
        raise TriptychError("give the text as an argument or with --input, not both")
    if not (lines := [line for line in read_text(file).split("\n") if line.strip()]):
        raise TriptychError(f"{file} has no text in it")
    return lines
