"""NVIDIA's perf_analyzer, on the input files that an export writes."""

import json

import pytest
from PIL import Image

from support.serving import run_cli


@pytest.mark.slow
def test_it_sweeps_generation_captions_and_embedding(eyes_repository, tmp_path):
    done = run_cli(
        "perf", eyes_repository, "--clients=1", "--clients=3", "--requests=3", "--out", tmp_path
    )
    assert done.returncode == 0, done.stderr
    curves = json.loads((tmp_path / "perf.json").read_text())
    assert list(curves) == ["eyes: generate", "eyes: caption", "eyes: embed"]
    for points in curves.values():
        assert [one["clients"] for one in points] == [1, 3]
        assert all(one["requests_per_s"] > 0 < one["p50_ms"] <= one["p99_ms"] for one in points)
    assert Image.open(tmp_path / "perf.png").width > 1000
