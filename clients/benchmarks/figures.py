"""From what was timed to the figures that are reported."""

import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks.peers.generators import Times
from triptych_contract.errors import TriptychError


def summary(values: Sequence[float]) -> dict[str, Any]:
    return {"median": statistics.median(values), "rounds": list(values)}


def tokens_per_s(requests: Sequence[Times], tokens: int) -> float:
    counts = {len(times) - 1 for times in requests}
    if counts != {tokens}:
        raise TriptychError(f"answers had {sorted(counts)} tokens, not {tokens} each")
    took = max(times[-1] for times in requests) - min(times[0] for times in requests)
    return tokens * len(requests) / took


def latencies(rounds: Sequence[Sequence[Times]], streams: bool) -> dict[str, float]:
    """In milliseconds. An ordinary step is one after the last prompt has been read."""
    requests = [times for one in rounds for times in one]
    found = {"p99_ms": 1e3 * float(np.percentile([t[-1] - t[0] for t in requests], 99))}
    if not streams:
        return found
    gaps = []
    ordinary_gaps = []
    for one in rounds:
        prompts_read_at = max(times[1] for times in one)
        for times in one:
            for before, after in pairwise(times[1:]):
                if after <= before + 1e-3:  # Tokens of one piece come together.
                    continue
                gaps.append(after - before)
                if before >= prompts_read_at:
                    ordinary_gaps.append(after - before)
    return found | {
        "first_token_ms": 1e3 * statistics.median(t[1] - t[0] for t in requests),
        "per_token_ms": 1e3 * statistics.median((t[-1] - t[1]) / (len(t) - 2) for t in requests),
        "ordinary_step_ms": 1e3 * statistics.median(ordinary_gaps or [0]),
        "longest_stall_ms": 1e3 * max(gaps, default=0),
    }


def divergence(reference: Any, places: Sequence[Sequence[tuple[int, float]]]) -> float:
    """Mean KL from the `reference` log-probabilities, with all unlisted tokens taken as one."""
    total = 0.0
    for row, place in zip(reference, places, strict=True):
        ours = np.exp([logprob for _, logprob in place])
        theirs = np.exp(np.asarray(row[[token for token, _ in place]], np.float64))
        p, q = (np.append(x, 1 - x.sum()).clip(1e-6) for x in (theirs, ours))
        total += float((p * np.log(p / q)).sum())
    return total / len(places)


def compared(rates: Mapping[str, Sequence[float]], ours: str) -> list[dict[str, Any]]:
    """A row for each system, with its ratio to the fastest whose name does not begin `ours`.

    With no such peer the ratio is 0.
    """
    peers = (
        statistics.median(values) for name, values in rates.items() if not name.startswith(ours)
    )
    best = max(peers, default=0)
    rows = []
    for name, values in rates.items():
        ratio = statistics.median(values) / best if best else 0
        rows.append({"system": name, **summary(values), "ratio": ratio})
    return rows
