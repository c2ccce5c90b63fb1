"""Exact search: the cosine of a query with every row."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from triptych.client import Client
from triptych.index.reading import Entry, Index, Vectors
from triptych.renaming import renaming
from triptych.results import ModelInfo
from triptych_contract.errors import TriptychError

# As in sentence-transformers' `encode_query`.
_QUERY_PROMPT = "query"
_LEAST_NORM = 1e-12

Query = str | Path


@dataclass(frozen=True)
class Hit:
    """`score` is the cosine, unless a reranker has given its own."""

    entry: Entry
    score: float
    cosine: float


def embed_query(
    client: Client,
    info: ModelInfo,
    index: Index,
    query: Query,
    *,
    prompt_name: str | None = None,
    truncate: int | None = None,
) -> Vectors:
    """[width], pooled and cut as the index's rows were. A path is a picture."""
    config = index.facts.config
    if info.export_id != config.export_id:
        raise TriptychError(
            f"{index.path} was made by {index.facts.model} with the export {config.export_id}, and "
            f"the server's {info.name} is the export {info.export_id}; serve the first, or make "
            "the index again with `triptych embed --rebuild`"
        )
    is_text = isinstance(query, str)
    if is_text and not info.reads_text:
        raise TriptychError(f"{info.name} reads only images; search it with --image")
    if not is_text and not info.reads_images:
        raise TriptychError(f"{info.name} reads only text; search it with a text")
    if is_text and prompt_name is None and _QUERY_PROMPT in info.prompt_names:
        prompt_name = _QUERY_PROMPT
    with renaming({"text_input": "the query"}):
        (vector,) = client.embed(
            info.name,
            query if isinstance(query, str) else None,
            image=query.absolute() if isinstance(query, Path) else None,
            export_id=config.export_id,
            pooling=config.options.pooling,
            dimensions=config.options.dimensions,
            prompt_name=prompt_name,
            truncate=truncate,
        )
    return np.asarray(vector)


def nearest(index: Index, query: Vectors, top: int) -> list[Hit]:
    """Best first. Equal scores keep the index's order, and a row that failed is left out."""
    parts = [_cosines(vectors, query) for vectors in index.vectors()]
    scores = np.concatenate(parts) if parts else np.empty(0, np.float32)
    candidates = np.flatnonzero(np.isfinite(scores))
    if top < len(candidates):
        least = np.partition(scores[candidates], -top)[-top]
        candidates = candidates[scores[candidates] >= least]
    best = candidates[np.argsort(-scores[candidates], kind="stable")[:top]]
    return [
        Hit(entry=entry, score=score, cosine=score)
        for entry, score in zip(index.entries(best.tolist()), scores[best].tolist(), strict=True)
    ]


def _cosines(vectors: Vectors, query: Vectors) -> Vectors:
    """[rows, width], [width] -> [rows]. Not every checkpoint's vectors have unit length."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors)) * np.linalg.norm(query)
    # BLAS rounds a row by its place in the matrix, and would give duplicates different scores.
    products = np.einsum("ij,j->i", vectors, query)
    cosines: Vectors = products / np.maximum(norms, _LEAST_NORM)
    return cosines
