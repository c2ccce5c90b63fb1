"""Completions and chat."""

from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter, Response

from triptych.api import schemas
from triptych.api.choices import ChatChoice, TextChoice
from triptych.api.errors import as_json
from triptych.api.events import EventStream
from triptych.api.upstream import Triton, Upstream, all_or_none, envelope
from triptych.results import Generation
from triptych_contract.errors import InvalidRequest

router = APIRouter(tags=["Generation"])

_COMPLETION_TOKENS = 16
# OpenAI's chat has no limit. A small model may never stop, and would then fill its whole context.
_CHAT_TOKENS = 1024

Choice = Callable[[Generation], dict[str, Any]]


def each_input(given: schemas.Inputs, name: str, most: int) -> list[Any]:
    items: list[Any] = (
        [given] if isinstance(given, str) or (given and type(given[0]) is int) else given
    )
    if not 1 <= len(items) <= most:
        raise InvalidRequest(f"{name} has {len(items)} items; it may have from 1 to {most}")
    return items


@router.post("/v1/completions")
async def completions(body: schemas.Completion, triton: Triton) -> Response:
    head = envelope("cmpl", "text_completion", await triton.model_for(body, "generate"))
    count, echo, scored = body.n or 1, bool(body.echo), body.logprobs is not None
    given = each_input(body.prompt, "prompt", schemas.MAX_CHOICES // count)
    options = {
        "max_tokens": _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens,
        "fit_max_tokens": body.max_tokens is None or None,
        "logprobs": scored,
        "top_logprobs": body.logprobs,
        # It also brings the text of a prompt that came as ids.
        "prompt_logprobs": echo
        and (scored or body.max_tokens == 0 or not isinstance(given[0], str)),
    }
    choices = [TextChoice(n, given[n // count], echo, scored) for n in range(len(given) * count)]
    return await _answer(triton, body, head, given, options, choices)


@router.post("/v1/chat/completions")
async def chat(body: schemas.Chat, triton: Triton) -> Response:
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = envelope("chatcmpl", kind, await triton.model_for(body, "generate"))
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    scored = bool(body.logprobs or body.top_logprobs)
    options = {
        "messages": body.messages,
        "max_tokens": _CHAT_TOKENS if limit is None else limit,
        "fit_max_tokens": limit is None or None,
        "logprobs": scored,
        "top_logprobs": body.top_logprobs,
    }
    choices = [ChatChoice(index, bool(body.stream), scored) for index in range(body.n or 1)]
    return await _answer(triton, body, head, [None], options, choices)


async def _answer(
    triton: Upstream,
    body: schemas.Generating,
    head: dict[str, Any],
    prompts: Sequence[Any],
    options: dict[str, Any],
    choices: Sequence[Choice],
) -> Response:
    """Each prompt is one request, which gives `n` of the choices."""
    count, searches = body.n or 1, (body.num_beams or 1) > 1
    options = options | {name: getattr(body, name) for name in schemas.Sampled.model_fields}
    options["temperature"] = float(not searches) if body.temperature is None else body.temperature
    options["stop_words"] = body.stop or None
    options["truncate"] = body.truncate_prompt_tokens
    options["seed"] = None if body.seed is None else body.seed % 2**64
    # A search has one answer, which is then each of its prompt's choices.
    num_samples = 1 if searches else count
    copies = count // num_samples

    def numbers(request: int, piece: Generation) -> range:
        first = request * count + piece.index
        return range(first, first + copies)

    def usage(answers: list[Generation]) -> dict[str, int]:
        read = sum(one.num_input_tokens for one in answers if one.index == 0)
        written = copies * sum(one.num_output_tokens for one in answers)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    client, model = triton.client, head["model"]
    if not body.stream:
        samples = await all_or_none(
            [client.sample(model, prompt, n=num_samples, **options) for prompt in prompts]
        )
        made = [
            choices[number](answer)
            for request, answers in enumerate(samples)
            for answer in answers
            for number in numbers(request, answer)
        ]
        every = [answer for answers in samples for answer in answers]
        return as_json(head | {"choices": made, "usage": usage(every)})
    counted = bool(body.stream_options and body.stream_options.include_usage)
    head = head | {"usage": None} if counted else head

    def events(request: int, piece: Generation) -> list[Any]:
        return [head | {"choices": [choices[number](piece)]} for number in numbers(request, piece)]

    def ending(answers: list[Generation]) -> list[Any]:
        return [head | {"choices": [], "usage": usage(answers)}] if counted else []

    streams = [client.stream(model, prompt, n=num_samples, **options) for prompt in prompts]
    return EventStream(streams, num_samples, events, ending)
