"""The GPU workloads through the server, some beside transformers in fp16 on the same GPU."""

import gc
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import streams, workloads
from benchmarks.gpu_workloads import MILLISECONDS, TOKENS_PER_S, WORKLOADS, Load, Workload
from triptych.launcher.process import TritonServer
from triptych.servers.ports import Ports
from triptych_backend.runtime.device.hardware import gpu_name
from triptych_contract.manifest import read_manifest
from triptych_contract.runtimes import TORCH
from triptych_export.export import ExportOptions, export
from triptych_export.gate import reference
from triptych_export.gate.compare import RELATIVE_ERROR
from triptych_export.progress import say
from triptych_export.sources import open_source
from triptych_export.verify import verify

_NAME = "timed"

Row = dict[str, Any]


def run_gpu_benchmark(rounds: int) -> dict[str, Any]:
    rows: list[Row] = []
    for name, workload in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as scratch:
            prepare(workload, Path(scratch), "auto", gated=True)
            rows += measure(name, workload, Path(scratch), rounds)
    return {"gpu": gpu_name(), "torch": torch.__version__, "rows": rows}


def prepare(workload: Workload, folder: Path, runtime: str = TORCH.name, *, gated: bool) -> None:
    """Draws the weights and exports them, into `folder`."""
    source = workload.save(folder / "checkpoint")
    options = ExportOptions(name=_NAME, runtime=runtime, skip_verify=not gated, random_weights=True)
    export(str(source), folder / "models", options)
    gc.collect()
    torch.cuda.empty_cache()


def passes_the_gate(folder: Path) -> bool:
    """Random weights have near ties everywhere, so only their relative errors are judged."""
    (manifest,) = verify(folder / "models")
    judged = [one for one in manifest.fidelity if one.name.endswith(RELATIVE_ERROR)]
    for one in judged:
        say(f"{one.name}: {one.value:.3g}, and must be {one.bound} {one.limit:g}")
    return all(one.passed for one in judged)


def measure(name: str, workload: Workload, folder: Path, rounds: int) -> Iterator[Row]:
    """Of what `prepare` left in `folder`. Each load's first round only warms it."""
    manifest = read_manifest(folder / "models", _NAME)
    generator = random.Random(0)
    system = f"{manifest.runtime} {manifest.precisions['language_model']}"
    ports = Ports.free()
    began = time.monotonic()
    with TritonServer([folder / "models"], ports, {"image_cache_bytes": 0}) as server:
        facts = {"start_s": time.monotonic() - began, "notices": list(server.log.notices)}
        for load in workload.loads:
            requests = [load.draw(generator) for _ in range(1 + rounds)]
            _, *timed = streams.run_rounds(ports.url(ports.grpc), _NAME, requests, load.clients)
            row = _row(name, load, system, [_figure(load, one) for one in timed])
            if load.target:
                ratio = row["median"] / load.target
                share = 1 / ratio if load.unit == MILLISECONDS else ratio
                row |= {"target": load.target, "share_of_target": share}
            yield row | facts
    compared = [load for load in workload.loads if load.beside_transformers]
    if compared:
        source = open_source(str(folder / "checkpoint"))
        peer = reference.language_model(source.language_model.checkpoint)
        peer = peer.half().cuda() if gpu_name() else peer
        for load in compared:
            prompts = [one["prompt"] for one in load.draw(generator)[: load.clients]]
            _, *rates = (
                workloads.through_transformers(peer, prompts, load.new_tokens[0])
                for _ in range(1 + rounds)
            )
            yield _row(name, load, "transformers", rates)


def _figure(load: Load, timed: streams.Round) -> float:
    if load.unit == MILLISECONDS:
        return 1000 * timed.median_request_s
    return (timed.num_tokens if load.unit == TOKENS_PER_S else load.requests) / timed.seconds


def _row(name: str, load: Load, system: str, values: list[float]) -> Row:
    return {
        "workload": f"{name}, {load}",
        "system": system,
        "median": statistics.median(values),
        "unit": load.unit,
        "rounds": values,
    }


def format_gpu_report(report: dict[str, Any]) -> str:
    lines = [f"{report['gpu'] or 'No GPU'}, streamed, with random weights"]
    for row in sorted(report["rows"], key=lambda one: one["workload"]):
        target = f", target {row['target']}" if "target" in row else ""
        lines.append(
            f"{row['workload']:<60}{row['system']:<16}{row['median']:>9.1f} {row['unit']:<11}"
            f"({min(row['rounds']):.0f}-{max(row['rounds']):.0f}{target})"
        )
    return "\n".join(lines)
