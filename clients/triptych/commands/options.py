"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from triptych_contract.errors import TriptychError
from triptych_contract.text_files import read_text

Json = Annotated[bool, Option("--json", help="Print JSON, one object a line.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")
]
Model = Annotated[str, Option(help="The export's NAME.")]
Url = Annotated[str, Option(metavar="HOST:GRPC_PORT")]
Input = Annotated[Path | None, Option("--input", help="A text file with one item a line.")]
Truncate = Annotated[int | None, Option(help="Keep this many tokens; -1 for as many as fit.")]


def texts_from(arguments: list[str], file: Path | None) -> list[str]:
    if file is None:
        return arguments
    if arguments:
        raise TriptychError("give the text as an argument or with --input, not both")
    if not (lines := [line for line in read_text(file).split("\n") if line.strip()]):
        raise TriptychError(f"{file} has no text in it")
    return lines
