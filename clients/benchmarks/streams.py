"""Streaming clients spread over processes, since one interpreter cannot keep up with a GPU."""

import math
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple

from triptych.client import Client

_CLIENTS_PER_PROCESS = 8
_MOST_PROCESSES = 12
_TIMEOUT_S = 120
_together: Barrier

# The arguments of `Client.stream`, by name.
Request = dict[str, Any]


class Round(NamedTuple):
    seconds: float
    num_tokens: int
    median_request_s: float


def run_rounds(
    url: str, model: str, rounds: Sequence[Sequence[Request]], clients: int
) -> list[Round]:
    """Each client sends its next request when its last one is answered."""
    count = min(_MOST_PROCESSES, math.ceil(clients / _CLIENTS_PER_PROCESS))
    context = multiprocessing.get_context("spawn")
    found = []
    together = context.Barrier(count)
    with ProcessPoolExecutor(count, context, initializer=_keep, initargs=(together,)) as pool:
        for requests in rounds:
            shares = [(requests[n::count], len(range(n, clients, count))) for n in range(count)]
            runs = [pool.submit(_run, url, model, *share) for share in shares]
            timed = [one for run in runs for one in run.result()]
            starts, ends, num_tokens = zip(*timed, strict=True)
            median = statistics.median(end - start for start, end, _ in timed)
            found.append(
                Round(
                    seconds=max(ends) - min(starts),
                    num_tokens=sum(num_tokens),
                    median_request_s=median,
                )
            )
    return found


def _keep(barrier: Barrier) -> None:
    """A barrier can only be handed to a process as it starts."""
    global _together
    _together = barrier


def _run(
    url: str, model: str, requests: Sequence[Request], clients: int
) -> list[tuple[float, float, int]]:
    """Each request's start, its end and its tokens."""

    def ask(request: Request) -> tuple[float, float, int]:
        start = time.monotonic()
        pieces = client.stream(model, ignore_eos=True, **request)
        num_tokens = sum(len(piece.token_ids) for piece in pieces)
        return start, time.monotonic(), num_tokens

    with Client(url, _TIMEOUT_S) as client, ThreadPoolExecutor(clients) as pool:
        client.generate(model, [0], max_tokens=1)
        _together.wait(_TIMEOUT_S)
        return list(pool.map(ask, requests))
