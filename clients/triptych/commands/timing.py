"""bench and perf: the commands that time a server."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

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
    from triptych.bench import captions, gpu, pages, pooling, replicas, run, starter
    from triptych.bench.peers.environments import NoPeer
    from triptych.bench.report import draw_report, format_report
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


def perf(
    sources: Annotated[list[str], Argument(metavar="REPO_OR_SOURCE...")],
    clients: Annotated[
        list[int] | None, Option(min=1, max=256, help="Repeatable. Default: 1, 2, 4, 8 and 16.")
    ] = None,
    requests: Annotated[int, Option(min=1, max=1000, help="For each client.")] = 8,
    out: Annotated[Path, Option(help="The folder for perf.json and perf.png.")] = Path("perf"),
) -> None:
    """Start Triton, sweep concurrency with NVIDIA's perf_analyzer, and draw the curves.

    Example: triptych perf starter --clients 1 --clients 16
    """
    from triptych.bench.perf import run_perf

    run_perf(sources, clients or [1, 2, 4, 8, 16], requests, out)
    print(f"Wrote {out / 'perf.json'} and {out / 'perf.png'}")
