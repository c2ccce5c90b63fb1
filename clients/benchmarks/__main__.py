"""What `triptych bench` runs."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from triptych import cli
from triptych.bulk.replacing import Replacement
from triptych_contract.errors import TriptychError, quote

_PARTS = ("generation", "starter", "pooling", "replicas")
_AT_FULL_SIZE = ("captions", "pages")


def bench(
    rounds: Annotated[int, Option(min=1, max=50, help="Each figure is their median.")] = 3,
    out: Annotated[
        Path | None, Option(help="Write the figures here as JSON, and a plot beside it.")
    ] = None,
    texts: Annotated[
        Path | None, Option(help="For the encoders: a CSV with a text column.")
    ] = None,
    only: Annotated[
        str | None, Option(help=f"{', '.join(_PARTS)}; or at full size, captions or pages.")
    ] = None,
    without: Annotated[
        list[str] | None, Option(metavar="WORD", help="Leave out generators so named. Repeatable.")
    ] = None,
    proxy_config: Annotated[Path, Option(help="For the replicas.")] = Path("deploy/proxy"),
) -> None:
    """Time the server beside its peers: on the GPU if there is one, else on the CPU.

    Example: triptych bench --rounds 5 --texts banking77_test.csv --out bench.json
    """
    if only not in (None, *_PARTS, *_AT_FULL_SIZE):
        raise TriptychError(f"--only takes {', '.join(_PARTS + _AT_FULL_SIZE)}, not {quote(only)}")
    from benchmarks import captions, gpu, pages, pooling, replicas, run, starter
    from benchmarks.peers.environments import NoPeer
    from benchmarks.report import draw_report, format_report
    from triptych_backend.runtime.device.hardware import gpu_name

    lines, on_gpu = pooling.read_texts(texts), gpu_name()
    parts: dict[str, tuple[Any, Any]] = {
        "generation": (gpu.run_gpu_benchmark, gpu.format_gpu_report)
        if on_gpu
        else (lambda n: run.run_benchmark(n, without or ()), format_report),
        "starter": (starter.time_starter, format_report),
        "pooling": (lambda n: {"pooling": pooling.time_pooling(lines, n)}, format_report),
        "replicas": (
            lambda n: {"replicas": replicas.time_replicas(proxy_config, n)},
            format_report,
        ),
        "captions": (captions.run_caption_benchmark, captions.format_caption_report),
        "pages": (pages.run_page_benchmark, pages.format_page_report),
    }
    if not on_gpu and only in (None, "generation"):
        print("Skipping the GPU benchmark: torch sees no GPU", flush=True)
    report: dict[str, Any] = {}
    plotted: dict[str, Any] = {}
    for name in [only] if only else ["generation", "pooling"] if on_gpu else _PARTS:
        measure, as_text = parts[name]
        try:
            report |= (found := measure(rounds))
        except NoPeer as error:
            print(f"Skipping {name}: {error}")
            continue
        print(as_text(found), flush=True)
        plotted |= found if as_text is format_report else {}
        if out:
            replacement = Replacement(out)
            with replacement.open() as file:
                file.write(f"{json.dumps(report, indent=2)}\n".encode())
            replacement.commit()
    if out and plotted:
        draw_report(plotted, out.with_name(f"{out.stem}-plot.png"))


if __name__ == "__main__":
    program = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    program.command()(bench)
    cli.run(program, "triptych bench")
