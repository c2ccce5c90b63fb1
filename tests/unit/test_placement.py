import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych import TriptychError
from triptych_backend.edge.process import take_gpus
from triptych_backend.runtime.device.parallel.decoder import into_batches
from triptych_backend.runtime.protocol import Segment
from triptych_contract import layout
from triptych_contract.settings import Settings


@pytest.mark.parametrize(
    ("role", "instance", "changes", "expected"),
    [
        (layout.VISION_ENCODER, 0, {"language_device": 1}, "4,5,6,7"),
        (layout.VISION_ENCODER, 1, {"vision_device": 3}, "7"),
        (layout.LANGUAGE_MODEL, 0, {"language_device": 1, "tensor_parallel": 2}, "5,6"),
        (layout.LANGUAGE_MODEL, 1, {"spread_instances": 1, "tensor_parallel": 2}, "6,7"),
        (layout.PREPROCESS, 9, {"spread_instances": 1}, "4,5,6,7"),
    ],
)
def test_a_stage_sees_its_own_gpus(monkeypatch, role, instance, changes, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    take_gpus(Settings(**changes), role, instance)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == expected


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(TriptychError, match=r"vision_device .* GPU 1.* shows 0"):
        take_gpus(Settings(vision_device=1), layout.VISION_ENCODER, 0)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=12), st.integers(1, 4), st.booleans())
def test_a_pipeline_gets_each_segment_once_and_beams_together(lengths, depth, forks):
    segments = [Segment(slot, 0, [0] * count) for slot, count in enumerate(lengths)]
    segments[-1].fork = (0, 0) if forks else None
    batches = [[one.slot for one in batch] for batch in into_batches(segments, depth)]
    assert sorted(slot for batch in batches for slot in batch) == list(range(len(lengths)))
    assert len(batches) <= depth
    if forks:
        assert {0, len(lengths) - 1} <= set(batches[0])
    elif len(set(lengths)) == 1:
        assert len(batches) == min(depth, len(lengths))
