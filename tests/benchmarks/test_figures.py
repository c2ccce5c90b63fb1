"""The benchmark's arithmetic."""

import numpy as np
import pytest

from benchmarks import figures
from benchmarks.report import draw_report, format_report
from triptych import TriptychError

REQUESTS = [[0, 0.1, 0.6, 0.7, 0.7], [0, 0.6, 0.7, 0.8, 2.0]]


def test_rates_and_latencies():
    assert figures.tokens_per_s(REQUESTS, 4) == 4
    with pytest.raises(TriptychError, match="not 5 each"):
        figures.tokens_per_s(REQUESTS, 5)
    found = figures.latencies([REQUESTS], streams=True)
    names = "first_token_ms", "ordinary_step_ms", "longest_stall_ms"
    assert [found[name] for name in names] == pytest.approx([350, 100, 1200])
    assert figures.latencies([REQUESTS], streams=False).keys() == {"p99_ms"}


def test_divergence_takes_the_unlisted_tokens_as_one():
    reference = np.log([[0.5, 0.3, 0.2]])
    assert figures.divergence(reference, [[(1, np.log(0.3))]]) == pytest.approx(0)
    assert figures.divergence(reference, [[(0, np.log(0.25))]]) == pytest.approx(
        0.5 * np.log(4 / 3)
    )


def test_a_report_compares_with_the_fastest_peer(tmp_path):
    rates = {"Triptych": [9, 3, 6], "slow": [1], "fast": [4, 4]}
    report = {"pooling": [{"model": "m"} | row for row in figures.compared(rates, "Triptych")]}
    assert format_report(report).splitlines()[1].split() == ["Triptych", "6", "3-9", "1.50"]
    draw_report(report, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
