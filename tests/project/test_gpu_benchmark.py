"""The GPU benchmark's own code, run small on the CPU. No speed is asserted."""

import pytest

from triptych.bench import gpu
from triptych_export.samples import random_weights
from triptych_models.gpt2 import Gpt2Config
from triptych_models.qformer import QFormerConfig
from triptych_models.vit import VitConfig


@pytest.mark.slow
def test_it_times_random_weights_through_the_server(tmp_path):
    sizes = VitConfig(32, 8, 32, 1, 2, 64), QFormerConfig(4, 32, 2, 2, 64, 2, 32)
    bridge = random_weights.save_blip2(tmp_path, *sizes, config := Gpt2Config(300, 128, 32, 1, 2))
    language = random_weights.save_language_model(tmp_path / "language", config)
    rows = gpu.time_generation(str(language), ["torch"], {1: 2, 10: 20}, rounds=1)
    rows += gpu.time_captions(str(bridge), ["torch"], rounds=1)
    report = gpu.format_gpu_report({"gpu": None, "gpt2_weights": "random", "rows": rows})
    assert [row["system"] for row in rows] == ["transformers"] * 2 + ["torch fp32"] * 3
    assert len(report.splitlines()) == 6
