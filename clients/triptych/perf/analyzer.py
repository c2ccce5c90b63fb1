"""NVIDIA's perf_analyzer: finding the program, and one sweep of it."""

import csv
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from triptych.progress import say
from triptych.transport.connection import GRPC_KEY_HEADER
from triptych_contract.errors import TriptychError
from triptych_contract.folders import cache_folder

# The last wheel with the program in it. The perf-analyzer wheels need glibc 2.38.
_WHEEL = "tritonclient==2.51.0"
_LIBRARIES = {"libb64.so.0d": "libb64*", "libcudart.so.12": "libcudart*"}
_LONGEST_S = 1800


def find_analyzer() -> tuple[str, dict[str, str]]:
    """The machine's own, or else NVIDIA's from PyPI; and the environment that it runs in."""
    if installed := shutil.which("perf_analyzer"):
        return installed, dict(os.environ)
    folder = cache_folder() / "perf_analyzer"
    program = folder / "perf_analyzer"
    if not program.exists():
        _download(program)
    package = importlib.util.find_spec("pytriton")
    assert package
    assert package.origin
    bundled = Path(package.origin).parents[1] / "nvidia_pytriton.libs"
    for name, pattern in _LIBRARIES.items():
        for library in list(bundled.glob(pattern))[:1]:
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(library)
    paths = [str(folder), str(bundled), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return str(program), {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(paths)}


def _download(program: Path) -> None:
    say(f"Fetching perf_analyzer from the {_WHEEL} wheel")
    program.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=program.parent) as scratch:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch, _WHEEL]
        done = subprocess.run(command, capture_output=True, text=True)
        for wheel in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                if names := [n for n in archive.namelist() if n.endswith("/perf_analyzer")]:
                    part = Path(scratch, "program")
                    part.write_bytes(archive.read(names[0]))
                    part.chmod(0o755)
                    part.replace(program)
                    return
    raise TriptychError(f"put perf_analyzer on PATH; pip did not bring it. {done.stderr[-300:]}")


def sweep(
    url: str,
    key: str,
    model: str,
    inputs: Path,
    streams: bool,
    levels: Sequence[int],
    requests: int,
) -> list[dict[str, float]]:
    """`requests` is each client's share. A stream's latency runs to its last piece."""
    program, environment = find_analyzer()
    points = []
    for clients in levels:
        with tempfile.TemporaryDirectory() as scratch:
            command = [program, "-m", model, "-u", url, "-i", "grpc", "--input-data", str(inputs)]
            command += ["-H", f"{GRPC_KEY_HEADER}:{key}"]
            if streams:
                command += ["--async", "--streaming"]
            report = f"{scratch}/report.csv"
            command += ["--concurrency-range", str(clients), "-f", report]
            command += ["--request-count", str(requests * clients)]
            try:
                done = subprocess.run(
                    command, env=environment, capture_output=True, text=True, timeout=_LONGEST_S
                )
            except subprocess.TimeoutExpired:
                raise TriptychError(f"perf_analyzer took over {_LONGEST_S} s on {model}") from None
            if done.returncode or not Path(report).exists():
                raise TriptychError(
                    f"perf_analyzer failed on {model}: {(done.stdout + done.stderr)[-600:]}"
                )
            (row,) = csv.DictReader(Path(report).read_text().splitlines())
        latencies = {f"p{n}_ms": float(row[f"p{n} latency"]) / 1000 for n in (50, 99)}
        points.append(
            {"clients": clients, "requests_per_s": float(row["Inferences/Second"]), **latencies}
        )
    return points
