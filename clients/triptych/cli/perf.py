"""`triptych perf`: a sweep with perf_analyzer."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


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
    from triptych.perf.curves import run_perf

    run_perf(sources, clients or [1, 2, 4, 8, 16], requests, out)
    print(f"Wrote {out / 'perf.json'} and {out / 'perf.png'}")
