"""The `triptych` command. Each command imports its heavy libraries only when it runs."""

import signal
import sys

import typer

from triptych.commands import building, calling, ranking, reading, serving
from triptych_contract.errors import TriptychError

app = typer.Typer(
    help="Turn a Hugging Face checkpoint into a pipeline on Triton Inference Server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    building.export,
    serving.serve,
    building.verify,
    building.bridge,
    calling.generate,
    calling.embed,
    ranking.classify,
    ranking.score,
    ranking.rerank,
    reading.ocr,
    serving.demo,
    serving.bench,
):
    app.command()(command)


def main() -> None:
    # These unwind the stack, so that servers stop and unfinished exports are removed. A shell
    # starts background jobs with SIGINT ignored, so that one needs setting too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        app(prog_name="triptych")
    except (TriptychError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
