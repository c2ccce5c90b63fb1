"""`make bench-engine`: what the scheduler and the cache give on a CPU, streamed through Triton."""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from benchmarks.host_time import host_milliseconds
from benchmarks.replicas import Running, replica
from benchmarks.run import NAME, SOURCE, fresh_prompts, prose_ids
from benchmarks.workloads import NEW_TOKENS, PROMPT_TOKENS
from triptych.client import Client
from triptych.launcher.repositories import cached_export
from triptych_contract.manifest import default_name
from triptych_export import STARTER
from triptych_export.samples import drawings

# Its context holds 8,000 new tokens.
_LONG_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Prompt tokens, clients and requests.
_LOADS = ((PROMPT_TOKENS, 1, 4), (PROMPT_TOKENS, 16, 32), (512, 8, 8))
_SAMPLED: dict[str, Any] = {"temperature": 0.8, "ignore_eos": True}

Figures = dict[str, list[float]]


def _client_of(server: Running) -> Client:
    return Client(server.address("grpc"), 600)


def _tokens_per_s(client: Client, prompts: list[list[int]], clients: int) -> float:
    def ask(prompt: list[int]) -> int:
        pieces = client.stream(NAME, prompt, max_tokens=NEW_TOKENS, seed=prompt[0], **_SAMPLED)
        return sum(len(piece.token_ids) for piece in pieces)

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, prompts)) / (time.perf_counter() - began)


def beside_a_baseline(baseline: str, rounds: int) -> Figures:
    """Both serve the baseline's own export of GPT-2, and take turns with the same prompts."""
    figures: Figures = defaultdict(list)
    draw = fresh_prompts(prose_ids())
    with ExitStack() as stack:
        repository = Path(stack.enter_context(tempfile.TemporaryDirectory()), "models")
        export = [baseline, "-P", "-m", "triptych", "export", SOURCE, "--out", str(repository)]
        subprocess.run(export, check=True, stdout=sys.stderr)
        servers = [
            stack.enter_context(replica(repository, python=one))
            for one in (sys.executable, baseline)
        ]
        clients = [stack.enter_context(_client_of(server)) for server in servers]
        for number, (length, at_once, count) in itertools.product(range(-1, rounds), _LOADS):
            prompts = list(draw(count, length))
            order = (0, 1) if number % 2 else (1, 0)
            rates = {side: _tokens_per_s(clients[side], prompts, at_once) for side in order}
            if number >= 0:  # The first round warms both.
                load = f"{length} in, {at_once} at once"
                figures[f"{load}: tokens/s"].append(rates[0])
                figures[f"{load}: the baseline's"].append(rates[1])
                figures[f"{load}: ratio"].append(rates[0] / rates[1])
    return figures


def _first_tokens_s(client: Client, model: str, n: int, **request: Any) -> float:
    """Until each of the samples has its first token. The rest is then read to its end."""
    began = time.perf_counter()
    started: dict[int, float] = {}
    for piece in client.stream(model, n=n, max_tokens=8, **_SAMPLED, **request):
        started.setdefault(piece.index, time.perf_counter() - began)
    return max(started.values())


def first_tokens_of_samples(rounds: int) -> Figures:
    """A salt of its own keeps each request from the caches."""
    figures: Figures = defaultdict(list)
    cases: dict[str, dict[str, Any]] = {
        "400 tokens": {"prompt": prose_ids()[:400]},
        "an image": {"image": drawings.stop_sign()},
    }
    with replica(cached_export(STARTER)) as server, _client_of(server) as client:
        for number, (name, request) in itertools.product(range(-1, rounds), cases.items()):
            one, many = (
                _first_tokens_s(client, STARTER, n, cache_salt=str(random.random()), **request)
                for n in (1, 16)
            )
            if number >= 0:
                figures[f"{name}: ms for n 1"].append(1000 * one)
                figures[f"{name}: ms for n 16"].append(1000 * many)
                figures[f"{name}: ratio"].append(many / one)
    return figures


def steps_behind_large_requests(rounds: int) -> Figures:
    """How long a request for one token waits. The large ones end with their server."""
    figures: Figures = defaultdict(list)
    model = default_name(_LONG_SOURCE)
    cases: dict[str, list[dict[str, Any]]] = {
        "n 256": [{"n": 256, "max_tokens": 400, **_SAMPLED}],
        "32 beams": [{"num_beams": 32, "max_tokens": 400, "ignore_eos": True}],
        "three with max_tokens 8,000": [{"max_tokens": 8000, **_SAMPLED}] * 3,
    }
    for name, requests in cases.items():
        with (
            ThreadPoolExecutor(len(requests) + 1) as pool,
            replica(cached_export(_LONG_SOURCE)) as server,
            _client_of(server) as client,
        ):
            for request in requests:
                pool.submit(list, client.stream(model, "Once upon a time", **request))
            time.sleep(2)
            for _ in range(rounds):
                seconds, step_s = _wait_and_step_s(client, model)
                figures[f"behind {name}: ms"].append(1000 * seconds)
                figures[f"behind {name}: in steps"].append(seconds / step_s)
    return figures


def _wait_and_step_s(client: Client, model: str) -> tuple[float, float]:
    """How long one token takes to come, and a step's time from a short answer just after it."""
    began = time.perf_counter()
    client.generate(model, "Hello", max_tokens=1)
    waited = time.perf_counter() - began
    # No token may repeat, so no draft is right, and each token takes one step.
    options: dict[str, Any] = {"max_tokens": 12, "ignore_eos": True, "no_repeat_ngram_size": 1}
    with closing(client.stream(model, "Hello", **options)) as pieces:
        arrivals = [(time.perf_counter(), piece.num_output_tokens) for piece in pieces]
    (first_at, first_count) = arrivals[0]
    (last_at, last_count) = arrivals[-1]
    return waited, (last_at - first_at) / (last_count - first_count)


def host_time(rounds: int) -> Figures:
    measured = [host_milliseconds() for _ in range(rounds)]
    return {f"256 sequences, {name}: ms": [one[name] for one in measured] for name in measured[0]}


def main() -> None:
    parts: dict[str, Callable[[int], Figures]] = {
        "host": host_time,
        "samples": first_tokens_of_samples,
        "turns": steps_behind_large_requests,
        "baseline": lambda rounds: beside_a_baseline(arguments.baseline, rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="PYTHON", help="of another install to time beside")
    parser.add_argument("--only", choices=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="write every round's figure here, as JSON")
    arguments = parser.parse_args()
    if not arguments.baseline:
        del parts["baseline"]
    figures: Figures = {}
    for part in [arguments.only] if arguments.only else parts:
        if part not in parts:
            parser.error("--only baseline needs --baseline")
        for name, values in parts[part](arguments.rounds).items():
            figures[name] = values
            spread = f"({min(values):.2f}-{max(values):.2f})"
            print(f"{name:<56}{statistics.median(values):>9.2f} {spread}", flush=True)
    if arguments.out:
        arguments.out.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
