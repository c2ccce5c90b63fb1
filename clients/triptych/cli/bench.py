"""`triptych bench`: the benchmarks, which are in a checkout and not in the wheel."""

import os
import sys
from pathlib import Path

from typer import Context

import triptych
from triptych_contract.errors import TriptychError


def bench(context: Context) -> None:
    """Time the server beside its peers. Works from a checkout."""
    beside_the_package = Path(triptych.__file__).parents[1] / "benchmarks"
    if not (beside_the_package / "gpu_report.py").is_file():
        raise TriptychError(
            "the benchmarks are not in an installed package; run `make bench` in a checkout, or "
            "`triptych perf` to load-test an export"
        )
    os.execv(sys.executable, [sys.executable, "-P", "-m", "benchmarks", *context.args])
