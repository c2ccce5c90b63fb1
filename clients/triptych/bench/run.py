"""The server and transformers take turns on the same cores, with the same prompts."""

import importlib.metadata
import re
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from triptych.bench import memory, workloads
from triptych.bench.api import api_process
from triptych.client import Client
from triptych.server.ports import Ports
from triptych.server.process import TritonServer
from triptych.server.repositories import cached_export
from triptych_backend.runtime.cores import usable_cores
from triptych_contract.manifest import read_manifest
from triptych_export import STARTER, samples
from triptych_export.gate import reference
from triptych_export.progress import track
from triptych_export.sources import open_source

_SOURCE, _NAME = "openai-community/gpt2", "gpt2"
_PEER = "transformers fp32"
# Clients -> requests in a round.
_LOADS = {1: 4, 16: 32}


def run_benchmark(rounds: int) -> dict[str, Any]:
    repository, starter = cached_export(_SOURCE), cached_export(STARTER)
    language = open_source(_SOURCE).language_model
    ids = language.tokenizer.encode(samples.prose()).ids
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("triptych", "onnxruntime", "torch", "transformers")
    return {
        "processor": processor[1] if processor else "unknown",
        "cores": usable_cores(),
        "versions": {name: importlib.metadata.version(name) for name in packages},
        "precision": read_manifest(repository, _NAME).precisions["language_model"],
        "tokens_per_s": _speeds(
            repository, reference.language_model(language.checkpoint), ids, rounds
        ),
        "starter": _footprint(starter, ids),
    }


def _speeds(repository: Path, peer: Any, ids: list[int], rounds: int) -> list[dict[str, Any]]:
    size, ports = workloads.PROMPT_TOKENS, Ports.free()
    rates: dict[tuple[int, str], list[float]] = defaultdict(list)
    url = ports.url(ports.grpc)
    with TritonServer([repository], ports), Client(url, 600) as client, api_process(url) as api:
        workloads.through_server(client, _NAME, [ids[-size:]], 1, stream=False)
        workloads.through_transformers(peer, [ids[-size:]], 1)
        for turn in track(range(rounds), "Timing"):
            for clients, count in _LOADS.items():
                prompts = [ids[turn + 64 * index :][:size] for index in range(count)]
                rates[clients, _PEER].append(workloads.through_transformers(peer, prompts, clients))
                for system, stream in (("Triptych", False), ("Triptych, streamed", True)):
                    rate = workloads.through_server(client, _NAME, prompts, clients, stream)
                    rates[clients, system].append(rate)
                    if clients > 1:
                        rate = workloads.through_api(api, _NAME, prompts, clients, stream)
                        rates[clients, system.replace("Triptych", "API")].append(rate)
    return [
        {
            "clients": clients,
            "system": system,
            "median": statistics.median(values),
            "rounds": values,
            "ratio": statistics.median(values) / statistics.median(rates[clients, _PEER]),
        }
        for (clients, system), values in rates.items()
    ]


def _footprint(repository: Path, ids: list[int]) -> dict[str, float]:
    ports, start = Ports.free(), time.perf_counter()
    with TritonServer([repository], ports) as server, Client(ports.url(ports.grpc), 600) as client:
        return {
            "ready_s": time.perf_counter() - start,
            "idle_gb": memory.resident_bytes(server.pid) / 1e9,
            "peak_gb": memory.peak_under_load(client, STARTER, server.pid, ids) / 1e9,
        }


def format_report(report: dict[str, Any]) -> str:
    lines = [
        f"GPT-2 ({report['precision']}), {workloads.PROMPT_TOKENS} tokens in and "
        f"{workloads.NEW_TOKENS} out, on {report['cores']} cores of {report['processor']}",
        f"{'clients':>7}  {'system':<20}{'tokens/s':>9}  {'range':<11}ratio",
    ]
    for row in report["tokens_per_s"]:
        spread = f"{min(row['rounds']):.0f}-{max(row['rounds']):.0f}"
        lines.append(
            f"{row['clients']:>7}  {row['system']:<20}{row['median']:>9.1f}  {spread:<11}"
            f"{row['ratio']:.2f}"
        )
    lines.append(
        "starter: ready in {ready_s:.1f} s; {idle_gb:.2f} GB idle, "
        "{peak_gb:.2f} GB with a full cache".format(**report["starter"])
    )
    return "\n".join(lines)
