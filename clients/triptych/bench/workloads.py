"""The work that is timed. Each function returns generated tokens per second."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from triptych.client import Client
from triptych_contract.errors import TriptychError

PROMPT_TOKENS = 32
NEW_TOKENS = 64

Prompts = Sequence[list[int]]


def through_server(
    client: Client, model: str, prompts: Prompts, clients: int, stream: bool
) -> float:
    """Each client sends its next prompt when its last one is answered."""

    def ask(prompt: list[int]) -> int:
        options: dict[str, Any] = {"max_tokens": NEW_TOKENS, "ignore_eos": True}
        if stream:
            return sum(len(piece.token_ids) for piece in client.stream(model, prompt, **options))
        return len(client.generate(model, prompt, **options).token_ids)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(ask, prompts))
    return _rate(tokens, prompts, start)


def through_transformers(model: Any, prompts: Prompts, clients: int) -> float:
    """Its best case: the clients' prompts come as one batch, with no padding and no server."""
    start, tokens = time.perf_counter(), 0
    with torch.inference_mode():
        for batch in torch.tensor(prompts, device=model.device).split(clients):
            output = model.generate(
                batch,
                attention_mask=torch.ones_like(batch),
                do_sample=False,
                min_new_tokens=NEW_TOKENS,
                max_new_tokens=NEW_TOKENS,
                pad_token_id=model.config.eos_token_id,
            )
            tokens += output[:, PROMPT_TOKENS:].cpu().numel()
    return _rate(tokens, prompts, start)


def _rate(tokens: int, prompts: Prompts, start: float) -> float:
    if tokens != NEW_TOKENS * len(prompts):
        raise TriptychError(f"{len(prompts)} prompts gave {tokens} tokens, not {NEW_TOKENS} each")
    return tokens / (time.perf_counter() - start)
