"""Embeddings, and vLLM's routes for classes, token rows, scores and reranking."""

from itertools import chain
from typing import Any

from fastapi import APIRouter, Response

from triptych.calls import ranked, take_images
from triptych.openai_api import schemas
from triptych.openai_api.bodies import BoundedRoute
from triptych.openai_api.errors import as_json
from triptych.openai_api.generating import each_input
from triptych.openai_api.listings import vector_listing
from triptych.openai_api.upstream import Triton, Upstream, envelope
from triptych.renaming import renaming
from triptych.results import Classification, Encoding, ModelInfo
from triptych_contract.errors import InvalidRequest, quote

router = APIRouter(tags=["Pooling"], route_class=BoundedRoute)

_NAMES = {"truncate": "truncate_prompt_tokens", "activation": "use_activation"}


@router.post("/v1/embeddings")
async def embeddings(body: schemas.Embeddings, triton: Triton) -> Response:
    model = await triton.model_for(body)
    found = await _encode(triton, model, body, "embed")
    if set(found.row_counts) != {1}:
        raise InvalidRequest(f"{model.name} gives a vector for each token; use /pooling")
    head = _head("embd", model, found)
    return vector_listing(head, "embedding", "embedding", list(found.output), body)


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
    items = list(found.output) if one_row else found.per_item()
    return vector_listing(_head("pool", model, found), "pooling", "data", items, body)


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
    options |= {
        "candidate_labels": body.candidate_labels,
        "hypothesis_template": body.hypothesis_template,
    }
    if (body.input is None) == (body.messages is None):
        raise InvalidRequest("give one of input and messages")
    if body.input is None:
        options |= {"messages": body.messages, "add_generation_prompt": body.add_generation_prompt}
    else:
        items = each_input(body.input, "input", schemas.MAX_ITEMS)
        if isinstance(items[0], str):
            options["texts"] = items
        else:
            options["input_ids"] = list(chain.from_iterable(items))
            options["input_lengths"] = [len(ids) for ids in items]
            options["require_special_tokens"] = True
    with renaming(_NAMES | {"text_input": "input", "input_ids": "input"}):
        return await triton.client.encode(model.name, **options)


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
        firsts = _one_item(queries.content)
    options = _cutting(body) | {"task": "score", "score_method": body.score_method}
    # True is the default where there is an activation, and an error where there is none.
    options["activation"] = False if body.use_activation is False else None
    first_name = "query" if isinstance(body, schemas.Rerank) else "queries"
    with renaming(_NAMES | {"text_input": first_name, "text_pair": "documents"}):
        return await triton.client.encode(model.name, **firsts, text_pair=seconds, **options)


def _cutting(body: schemas.Pooled) -> dict[str, Any]:
    return {"truncate": body.truncate_prompt_tokens, "truncation_side": body.truncation_side}


def _one_item(parts: list[dict[str, Any]]) -> dict[str, Any]:
    (marked,), images = take_images([{"content": parts}])
    texts = []
    for part in marked["content"]:
        if isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif part != {"type": "image"}:
            raise InvalidRequest(f"a query takes text and image_url parts, not {quote(part)}")
    if len(images) > 1:
        raise InvalidRequest("the query holds more than one image; it takes one")
    return {"texts": "\n".join(texts) or None, "image": [one.url for one in images] or None}


def _head(prefix: str, model: ModelInfo, found: Encoding) -> dict[str, Any]:
    return envelope(prefix, "list", model) | {"usage": _usage(found)}


def _usage(found: Encoding) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(found.num_input_tokens))


def _listing(
    prefix: str, model: ModelInfo, found: Encoding, data: list[dict[str, Any]]
) -> Response:
    numbered = [{"index": index, **one} for index, one in enumerate(data)]
    return as_json(_head(prefix, model, found) | {"data": numbered})
