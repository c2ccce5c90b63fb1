"""Embeddings, and vLLM's routes for classes, token rows, scores and reranking."""

import base64
from typing import Any

import numpy as np
import numpy.typing as npt
from fastapi import APIRouter, Response

from triptych.api import schemas
from triptych.api.errors import as_json
from triptych.api.generating import each_input
from triptych.api.upstream import Triton, Upstream, all_or_none, envelope
from triptych.calls import ranked, take_images
from triptych.results import Classification, Encoding, ModelInfo
from triptych_contract.errors import InvalidRequest, quote

router = APIRouter(tags=["Pooling"])

_IDS_AT_ONCE = 32


@router.post("/v1/embeddings")
async def embeddings(body: schemas.Embeddings, triton: Triton) -> Response:
    model = await triton.model_for(body)
    found = await _encode(triton, model, body, "embed")
    if set(found.row_counts) != {1}:
        raise InvalidRequest(f"{model.name} gives a vector for each token; use /pooling")
    data = [{"object": "embedding", "embedding": _packed(row, body)} for row in found.output]
    return _listing("embd", model, found, data)


@router.post("/classify")
async def classify(body: schemas.Classify, triton: Triton) -> Response:
    model = await triton.model_for(body)
    found = await _encode(triton, model, body, "classify")
    data = [
        {
            "label": one.label,
            "probs": one.scores,
            "num_classes": len(one.scores),
            "labels": one.labels,
        }
        for one in Classification.read(found)
    ]
    return _listing("classify", model, found, data)


@router.post("/pooling")
async def pooling(body: schemas.Pooling, triton: Triton) -> Response:
    model = await triton.model_for(body)
    task = body.task or next((one for one in model.tasks if one.endswith("classify")), "embed")
    found = await _encode(triton, model, body, task)
    one_row = task in ("embed", "classify") and set(found.row_counts) == {1}
    data = [
        {"object": "pooling", "data": _packed(rows[0] if one_row else rows, body)}
        for rows in found.per_item()
    ]
    return _listing("pool", model, found, data)


@router.post("/score")
@router.post("/v1/score")
async def score(body: schemas.Score, triton: Triton) -> Response:
    model = await triton.model_for(body)
    found = await _score(triton, model, body, body.queries, body.documents)
    data = [{"object": "score", "score": value} for value in found.output[:, 0].tolist()]
    return _listing("score", model, found, data)


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: schemas.Rerank, triton: Triton) -> Response:
    model = await triton.model_for(body)
    documents = body.texts()
    found = await _score(triton, model, body, body.query, documents)
    results = [
        {"index": one.index, "relevance_score": one.score}
        | ({"document": {"text": one.document}} if body.return_documents else {})
        for one in ranked(documents, found.output[:, 0].tolist(), body.top_n or None)
    ]
    head = {"id": envelope("rerank", "", model)["id"], "model": model.name}
    return as_json(head | {"usage": _usage(found), "results": results})


async def _encode(
    triton: Upstream, model: ModelInfo, body: schemas.Classify, task: str
) -> Encoding:
    options = _cutting(body) | {"task": task}
    options["activation" if task.endswith("classify") else "normalize"] = body.use_activation
    if isinstance(body, schemas.Embeddings):
        options |= {"dimensions": body.dimensions, "prompt_name": body.prompt_name}
    if body.messages and body.input is None:
        return await triton.client.encode(model.name, **_one_item(body.messages), **options)
    if body.input is None or body.messages:
        raise InvalidRequest("give one of input and messages")
    items = each_input(body.input, "input", schemas.MAX_ITEMS)
    if isinstance(items[0], str):
        return await triton.client.encode(model.name, items, **options)
    parts = []
    for first in range(0, len(items), _IDS_AT_ONCE):  # A request to Triton has one list of ids.
        some = items[first : first + _IDS_AT_ONCE]
        calls = [triton.client.encode(model.name, input_ids=ids, **options) for ids in some]
        parts += await all_or_none(calls)
    return Encoding.join(parts)


async def _score(
    triton: Upstream,
    model: ModelInfo,
    body: schemas.Score | schemas.Rerank,
    queries: str | list[str] | schemas.Parts,
    documents: str | list[str],
) -> Encoding:
    seconds = each_input(documents, "documents", schemas.MAX_ITEMS)
    firsts: dict[str, Any] = {"texts": queries}
    if isinstance(queries, schemas.Parts):
        firsts = _one_item([{"content": queries.content}])
    options = _cutting(body) | {"task": "score", "score_method": body.score_method}
    # True is the default where there is an activation, and an error where there is none.
    options["activation"] = False if body.use_activation is False else None
    return await triton.client.encode(model.name, **firsts, text_pair=seconds, **options)


def _cutting(body: schemas.Pooled) -> dict[str, Any]:
    return {"truncate": body.truncate_prompt_tokens, "truncation_side": body.truncation_side}


def _one_item(messages: list[dict[str, Any]]) -> dict[str, Any]:
    marked, images = take_images(messages)
    texts = []
    for content in (one.get("content") for one in marked):
        for part in content if isinstance(content, list) else [content]:
            if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
                texts.append(text)
            elif part != {"type": "image"}:
                raise InvalidRequest(f"a message takes text and image_url parts, not {quote(part)}")
    if len(images) > 1:
        raise InvalidRequest("messages hold more than one image; an item takes one")
    return {"texts": "\n".join(texts) or None, "image": images or None}


def _packed(values: npt.NDArray[np.float32], body: schemas.Embeddings) -> Any:
    if body.encoding_format != "base64":
        return values.tolist()
    kind = {"native": "=", "little": "<", "big": ">"}[body.endianness] + np.dtype(
        body.embed_dtype
    ).char
    return base64.b64encode(values.astype(kind).tobytes()).decode()


def _usage(found: Encoding) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(found.num_input_tokens))


def _listing(
    prefix: str, model: ModelInfo, found: Encoding, data: list[dict[str, Any]]
) -> Response:
    numbered = [{"index": index, **one} for index, one in enumerate(data)]
    return as_json(envelope(prefix, "list", model) | {"data": numbered, "usage": _usage(found)})
