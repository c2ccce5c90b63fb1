"""Embedding and reranking through the server, beside sentence-transformers on the same texts."""

import csv
import io
import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import figures
from benchmarks.peers import environments
from benchmarks.peers.environments import NoPeer
from benchmarks.peers.processes import started
from benchmarks.systems import OURS
from triptych.client import Client
from triptych.launcher.process import TritonServer
from triptych.launcher.repositories import cached_export
from triptych.servers.ports import Ports
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import default_name, read_manifest
from triptych_export import samples
from triptych_export.progress import say, track
from triptych_readers.text_files import read_text

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# sentence-transformers' back ends, and the environment of each. The first is the reference.
_PEERS = {
    "torch": "openvino",
    "onnx": "onnx",
    "onnx-int8": "onnx",
    "openvino": "openvino",
    "openvino-int8": "openvino",
}
_CLIENTS = 16
_REQUEST_ITEMS = 1024
_JUDGED_ITEMS = 256


def read_texts(path: Path | None) -> list[str]:
    """A CSV file's `text` column, as in Banking77; by default, our own sentences, rotated."""
    if path is None:
        words = (sentence.split() for sentence in samples.sentences(samples.prose()))
        return list(dict.fromkeys(" ".join(one[n:] + one[:n]) for one in words for n in range(8)))
    rows = csv.DictReader(io.StringIO(read_text(path)))
    texts = [row["text"] for row in rows if row.get("text")]
    if not texts:
        raise TriptychError(f"{path} has no column named text")
    return texts


def time_pooling(texts: Sequence[str], rounds: int) -> list[dict[str, Any]]:
    texts = list(texts)
    half = len(texts) // 2
    pairs = list(zip(texts[half:], texts[:half], strict=False))
    return [*_time(_EMBEDDER, "embed", texts, rounds), *_time(_RERANKER, "score", pairs, rounds)]


def _time(source: str, task: str, items: Sequence[Any], rounds: int) -> list[dict[str, Any]]:
    def ours(some: Sequence[Any]) -> Any:
        if task == "embed":
            return client.embed(name, some, truncate=-1)
        return client.score(name, *zip(*some, strict=True), truncate=-1)

    def peer_rate(ask: Callable[..., Any]) -> float:
        return len(items) / float(ask(items, 0)[0])

    repository = cached_export(source)
    name = default_name(source)
    ports = Ports.free()
    timers: dict[str, Callable[[], float]] = {}
    answers = {}
    judged = items[:_JUDGED_ITEMS]
    calibration = json.dumps(samples.sentences(samples.calibration_text()))
    with ExitStack() as stack:
        for variant, environment in _PEERS.items():
            try:
                python = environments.programs_of(environment) / "python"
                script = Path(environments.__file__).with_name("encoders.py")
                peer = stack.enter_context(
                    started([python, "-P", script, source, task, variant, calibration])
                )
                system = f"sentence-transformers {variant}"
                _, answers[system] = peer.ask(judged, len(judged))
                timers[system] = partial(peer_rate, peer.ask)
            except NoPeer as error:
                say(f"Leaving out sentence-transformers on {variant}: {error}")
        stack.enter_context(TritonServer([repository], ports))
        client = stack.enter_context(Client(ports.url(ports.grpc), 600))
        ways = {
            "bulk": partial(_rate, each=_REQUEST_ITEMS, clients=1),
            f"{_CLIENTS} clients": partial(_rate, each=1, clients=_CLIENTS),
        }
        for way, rate in ways.items():
            answers[f"{OURS}, {way}"] = ours(judged)
            timers[f"{OURS}, {way}"] = partial(rate, ours, items)
        rates = defaultdict(list)
        for _ in track(range(rounds), f"Timing {name}"):
            for system, timer in timers.items():
                rates[system].append(timer())
    precision = read_manifest(repository, name).precisions["encoder"]
    exact = answers.get("sentence-transformers torch")
    return [
        {
            "model": name,
            "precision": precision,
            **row,
            "error": _error(answers[row["system"]], exact),
        }
        for row in figures.compared(rates, OURS)
    ]


def _error(found: Any, exact: Any) -> float | None:
    """As the gate judges: relative L2 error for vectors, and the largest difference for scores."""
    if exact is None:
        return None
    gaps = np.asarray(found) - exact
    if gaps.ndim == 1:
        return float(np.abs(gaps).max())
    return float(np.linalg.norm(gaps) / np.linalg.norm(exact))


def _rate(ask: Callable[[Any], object], items: Sequence[Any], each: int, clients: int) -> float:
    """Items a second, when each client sends `each` of them as soon as it has its last answer."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, [items[at : at + each] for at in range(0, len(items), each)]))
    return len(items) / (time.perf_counter() - start)
