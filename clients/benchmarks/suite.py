"""What `triptych bench` runs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import captions, gpu, images, pages, pooling, replicas, run, starter
from benchmarks.peers.environments import NoPeer
from benchmarks.report import draw_report, format_report
from triptych.bulk.replacing import Replacement
from triptych_backend.runtime.device.hardware import gpu_name

_ON_A_CPU = ("generation", "starter", "pooling", "images", "replicas")
_ON_A_GPU = ("generation", "pooling")


def run_suite(
    only: str | None,
    rounds: int,
    out: Path | None,
    texts: Path | None,
    without: Sequence[str],
    proxy_config: Path,
) -> None:
    lines = pooling.read_texts(texts)
    on_gpu = gpu_name()
    parts: dict[str, tuple[Any, Any]] = {
        "generation": (lambda n: run.run_benchmark(n, without), format_report),
        "starter": (starter.time_starter, format_report),
        "pooling": (lambda n: {"pooling": pooling.time_pooling(lines, n)}, format_report),
        "replicas": (
            lambda n: {"replicas": replicas.time_replicas(proxy_config, n)},
            format_report,
        ),
        "images": (images.time_images, format_report),
        "captions": (captions.run_caption_benchmark, captions.format_caption_report),
        "pages": (pages.run_page_benchmark, pages.format_page_report),
    }
    if on_gpu:
        parts["generation"] = gpu.run_gpu_benchmark, gpu.format_gpu_report
    elif only in (None, "generation"):
        print("Skipping the GPU benchmark: torch sees no GPU", flush=True)
    report: dict[str, Any] = {}
    plotted: dict[str, Any] = {}
    usual = _ON_A_GPU if on_gpu else _ON_A_CPU
    for name in [only] if only else usual:
        measure, as_text = parts[name]
        try:
            found = measure(rounds)
        except NoPeer as error:
            print(f"Skipping {name}: {error}")
            continue
        report |= found
        print(as_text(found), flush=True)
        if as_text is format_report:
            plotted |= found
        if out:
            replacement = Replacement(out)
            with replacement.open() as file:
                file.write(f"{json.dumps(report, indent=2)}\n".encode())
            replacement.commit()
    if out and plotted:
        draw_report(plotted, out.with_name(f"{out.stem}-plot.png"))
