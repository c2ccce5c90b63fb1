"""Streaming clients spread over processes, since one interpreter cannot keep up with a GPU."""

import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from triptych.client import Client

_CLIENTS_PER_PROCESS = 8
_TIMEOUT_S = 120


def tokens_per_s(
    url: str, model: str, prompts: Sequence[list[int]], clients: int, new_tokens: int
) -> float:
    """Each client sends its next prompt when its last one is answered."""
    count = -(-clients // _CLIENTS_PER_PROCESS)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        ready = manager.Barrier(count)
        shares = [(prompts[n::count], len(range(n, clients, count))) for n in range(count)]
        runs = [pool.submit(_run, url, model, *share, new_tokens, ready) for share in shares]
        starts, ends, tokens = zip(*(run.result() for run in runs), strict=True)
    rate: float = sum(tokens) / (max(ends) - min(starts))
    return rate


def _run(
    url: str, model: str, prompts: Sequence[list[int]], clients: int, new_tokens: int, ready: Any
) -> tuple[float, float, int]:
    def ask(prompt: list[int]) -> int:
        pieces = client.stream(model, prompt, max_tokens=new_tokens, ignore_eos=True)
        return sum(len(piece.token_ids) for piece in pieces)

    with Client(url, _TIMEOUT_S) as client, ThreadPoolExecutor(clients) as pool:
        client.generate(model, prompts[0], max_tokens=1)
        ready.wait(_TIMEOUT_S)
        start = time.monotonic()
        tokens = sum(pool.map(ask, prompts))
        return start, time.monotonic(), tokens
