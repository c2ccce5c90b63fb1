"""The GPU runtimes through the server, beside transformers in fp16 on the same GPU."""

import gc
import io
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from triptych.bench import streams, workloads
from triptych.client import Client
from triptych.server.ports import Ports
from triptych.server.process import TritonServer
from triptych_backend.runtime.device.hardware import gpu_name
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import Manifest
from triptych_export.checkpoint import open_checkpoint
from triptych_export.export import ExportOptions, export
from triptych_export.gate import reference
from triptych_export.progress import say
from triptych_export.samples import drawings, random_weights
from triptych_export.sources import open_source
from triptych_export.targets import candidates
from triptych_models.gpt2 import Gpt2Config
from triptych_models.qformer import QFormerConfig

_GPT2 = "openai-community/gpt2"
_NAME = "timed"
_CAPTION_TOKENS = 20
_CAPTIONS = 20
# Clients -> requests in a round.
_LOADS = {1: 32, 64: 1024}

Row = dict[str, Any]


def run_gpu_benchmark(rounds: int) -> dict[str, Any]:
    runtimes = [target.runtime for target in candidates("auto", "fp16")]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            open_checkpoint(source := _GPT2).with_weights()
        except TriptychError as error:
            say(f"Timing random weights instead: {error}")
            source = str(random_weights.save_language_model(Path(scratch, "gpt2"), Gpt2Config()))
        rows = time_generation(source, runtimes, _LOADS, rounds)
        bridge = random_weights.save_blip2(
            Path(scratch, "blip2"), random_weights.VIT_G, QFormerConfig(), random_weights.OPT_2_7B
        )
        rows += time_captions(str(bridge), runtimes, rounds)
    weights = "real" if source == _GPT2 else "random"
    return {"gpu": gpu_name(), "torch": torch.__version__, "gpt2_weights": weights, "rows": rows}


def time_generation(
    source: str, runtimes: Sequence[str], loads: Mapping[int, int], rounds: int
) -> list[Row]:
    language = open_source(source).language_model
    peer = reference.language_model(language.checkpoint)
    peer = peer.half().cuda() if gpu_name() else peer
    draw, ids = random.Random(0), range(peer.config.vocab_size - 1)

    def prompts(count: int) -> list[list[int]]:
        return [draw.choices(ids, k=workloads.PROMPT_TOKENS) for _ in range(count)]

    rows = []
    for clients in loads:
        rates = [
            workloads.through_transformers(peer, prompts(2 * clients), clients)
            for _ in range(1 + rounds)
        ]
        rows.append(_row(f"GPT-2, {clients} at once", "transformers", rates[1:], "tokens/s"))
    for system, url in _servers(source, runtimes):
        for clients, count in loads.items():
            rates = [
                streams.tokens_per_s(url, _NAME, prompts(count), clients, workloads.NEW_TOKENS)
                for _ in range(rounds)
            ]
            rows.append(_row(f"GPT-2, {clients} at once", system, rates, "tokens/s"))
    return rows


def time_captions(source: str, runtimes: Sequence[str], rounds: int) -> list[Row]:
    file = io.BytesIO()
    drawings.stop_sign().save(file, "JPEG")
    options: dict[str, Any] = {"max_tokens": _CAPTION_TOKENS, "ignore_eos": True}

    def caption_ms(client: Client) -> float:
        start = time.perf_counter()
        list(client.stream(_NAME, image=file.getvalue(), **options))
        return 1000 * (time.perf_counter() - start)

    rows = []
    for system, url in _servers(source, runtimes):
        with Client(url, 120) as client:
            times = [
                statistics.median(caption_ms(client) for _ in range(_CAPTIONS))
                for _ in range(rounds)
            ]
        rows.append(_row("caption, random weights", system, times, "ms"))
    return rows


def _servers(source: str, runtimes: Sequence[str]) -> Iterator[tuple[str, str]]:
    """For each runtime that can export the source: what it is, and its running server's address."""
    for runtime in runtimes:
        with tempfile.TemporaryDirectory() as scratch:
            repository = Path(scratch, "models")
            try:
                manifest = export(source, repository, ExportOptions(_NAME, runtime))
            except TriptychError as error:
                if runtime == runtimes[-1]:
                    raise
                say(f"Skipping {runtime}: {error}")
                continue
            with _serving(repository) as url:
                yield _describe(manifest), url


@contextmanager
def _serving(repository: Path) -> Iterator[str]:
    gc.collect()
    torch.cuda.empty_cache()
    with TritonServer([repository], ports := Ports.free(), {"image_cache_bytes": 0}):
        yield ports.url(ports.grpc)


def _describe(manifest: Manifest) -> str:
    return f"{manifest.runtime} {manifest.precisions['language_model']}"


def _row(workload: str, system: str, values: list[float], unit: str) -> Row:
    median = statistics.median(values)
    return {
        "workload": workload,
        "system": system,
        "median": median,
        "unit": unit,
        "rounds": values,
    }


def format_gpu_report(report: dict[str, Any]) -> str:
    lines = [f"{report['gpu']}, streamed; GPT-2 has {report['gpt2_weights']} weights"]
    for row in sorted(report["rows"], key=lambda one: one["workload"]):
        lines.append(
            f"{row['workload']:<26}{row['system']:<16}{row['median']:>9.1f} {row['unit']:<9}"
            f"({min(row['rounds']):.0f}-{max(row['rounds']):.0f})"
        )
    return "\n".join(lines)
