"""A search's best rows, scored again by a model that reads each of them with the query."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from triptych.bulk.asking import Asker
from triptych.bulk.rows import Row
from triptych.client import Client
from triptych.index.reading import Entry
from triptych.index.searching import Hit, Query
from triptych.progress import say
from triptych.results import ModelInfo
from triptych_contract.errors import TriptychError


def rerank(
    client: Client, info: ModelInfo, query: Query, hits: list[Hit], method: str | None
) -> list[Hit]:
    """Best first. A row that cannot be scored is reported and left out."""
    if isinstance(query, Path) and not info.reads_images:
        raise TriptychError(f"{info.name} reads only text, so it cannot rerank for a picture")

    def ask(rows: Sequence[Row], export_id: str) -> list[float]:
        texts = [row.text or "" for row in rows]
        inputs: dict[str, Any]
        # A score takes pictures only as its first side.
        if isinstance(query, Path):
            inputs = {"queries": None, "image": [query.absolute()], "documents": texts}
        elif rows[0].image:
            images = [row.image for row in rows]
            inputs = {"queries": None, "image": images, "documents": [query] * len(rows)}
        else:
            inputs = {"queries": query, "documents": texts}
        # A row that fitted the embedding model need not fit this one, with the query beside it.
        scores = client.score(
            info.name, **inputs, export_id=export_id, score_method=method, truncate=-1
        )
        return list(map(float, scores))

    items = [_item(hit.entry, query, info) for hit in hits]
    if items and all(item.error for item in items):
        raise TriptychError(f"these rows cannot be reranked: {items[0].error}")
    answers = chain.from_iterable(Asker(export_id=info.export_id, ask=ask).answer(items))
    scored = []
    for hit, (_, answer) in zip(hits, answers, strict=True):
        if isinstance(answer, str):
            say(f"error: {hit.entry.image or f'row {hit.entry.index}'}: {answer}")
        else:
            scored.append(replace(hit, score=answer))
    return sorted(scored, key=lambda hit: -hit.score)


def _item(entry: Entry, query: Query, info: ModelInfo) -> Row:
    """What the reranker reads of a row: its picture where it can, or else its text."""
    if entry.image and info.reads_images and isinstance(query, str):
        return Row(image=entry.image.absolute())
    if entry.text is not None:
        return Row(text=entry.text)
    if info.reads_images:
        return Row(error="a reranker does not compare two pictures")
    return Row(error=f"{info.name} reads only text, and this is a picture")
