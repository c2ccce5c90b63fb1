"""Embedding and reranking through the server, beside sentence-transformers on the same texts."""

import csv
import io
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from triptych.client import Client
from triptych.server.ports import Ports
from triptych.server.process import TritonServer
from triptych.server.repositories import cached_export
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import default_name, read_manifest
from triptych_contract.text_files import read_text
from triptych_export import samples
from triptych_export.progress import track

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_PEER = "sentence-transformers"
_CLIENTS = 16
_REQUEST_ITEMS = 1024


class NoPeer(TriptychError):
    pass


def read_texts(path: Path | None) -> list[str]:
    """A CSV file's `text` column, as in Banking77; by default, the project's own sentences."""
    if path is None:
        return samples.sentences(samples.prose()) * 8
    rows = csv.DictReader(io.StringIO(read_text(path)))
    if not (texts := [row["text"] for row in rows if row.get("text")]):
        raise TriptychError(f"{path} has no column named text")
    return texts


def time_pooling(texts: Sequence[str], rounds: int) -> list[dict[str, Any]]:
    try:
        from sentence_transformers import CrossEncoder, SentenceTransformer

        embedder, reranker = SentenceTransformer(_EMBEDDER), CrossEncoder(_RERANKER)
    except (ImportError, OSError) as error:
        raise NoPeer(f"sentence-transformers, or its models, cannot be had ({error})") from error
    repositories = {
        default_name(source): cached_export(source) for source in (_EMBEDDER, _RERANKER)
    }
    embed_name, rerank_name = repositories
    texts = list(texts)
    queries = texts[len(texts) // 2 :] + texts[: len(texts) // 2]
    pairs = list(zip(queries, texts, strict=True))[: len(texts) // 2]
    ports, rates = Ports.free(), defaultdict(list)
    with (
        TritonServer([*repositories.values()], ports),
        Client(ports.url(ports.grpc), 600) as client,
    ):

        def embed(some: Sequence[str]) -> object:
            return client.embed(embed_name, some, truncate=-1)

        def score(some: Sequence[tuple[str, str]]) -> object:
            return client.score(rerank_name, *zip(*some, strict=True), truncate=-1)

        tasks: list[tuple[str, Any, Callable[[Any], object], Callable[[Any], object]]] = [
            (embed_name, texts, embedder.encode, embed),
            (rerank_name, pairs, reranker.predict, score),
        ]
        for _, items, peer, ours in tasks:
            peer(items[:64]), ours(items[:64])
        for _ in track(range(rounds), "Timing the encoders"):
            for name, items, peer, ours in tasks:
                rates[name, _PEER].append(_rate(peer, items, len(items), 1))
                rates[name, "Triptych, bulk"].append(_rate(ours, items, _REQUEST_ITEMS, 1))
                rates[name, f"Triptych, {_CLIENTS} clients"].append(_rate(ours, items, 1, _CLIENTS))
    return [
        {
            "model": name,
            "precision": read_manifest(repositories[name], name).precisions["encoder"],
            "system": system,
            "median": statistics.median(values),
            "rounds": values,
            "ratio": statistics.median(values) / statistics.median(rates[name, _PEER]),
        }
        for (name, system), values in rates.items()
    ]


def _rate(ask: Callable[[Any], object], items: Sequence[Any], each: int, clients: int) -> float:
    """Items a second, when each client sends `each` of them as soon as it has its last answer."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, [items[at : at + each] for at in range(0, len(items), each)]))
    return len(items) / (time.perf_counter() - start)


def format_pooling(rows: Sequence[dict[str, Any]]) -> str:
    lines = []
    for row in rows:
        if row["system"] == _PEER:
            lines.append(f"{row['model']} ({row['precision']}): items/s, range, ratio")
        spread = f"{min(row['rounds']):.0f}-{max(row['rounds']):.0f}"
        lines.append(f"  {row['system']:<24}{row['median']:>9.1f}  {spread:<11}{row['ratio']:.2f}")
    return "\n".join(lines)
