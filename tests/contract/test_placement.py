import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych import TriptychError
from triptych_backend.edge.process import take_gpus
from triptych_backend.runtime.batch import IMAGE
from triptych_backend.runtime.torch.kernel_check import batch_of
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
    take_gpus(Settings.of(**changes), role, instance)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == expected


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(TriptychError, match=r"vision_device .* GPU 1.* shows 0"):
        take_gpus(Settings.of(vision_device=1), layout.VISION_ENCODER, 0)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=12), st.integers(1, 4))
def test_a_pipeline_gets_each_sequence_once_with_its_own_slots_and_images(lengths, depth):
    batch = batch_of([(20, count) for count in lengths])
    batch.token_ids[::3] = IMAGE
    batch.image_embeds = np.arange(len(batch.token_ids[::3]), dtype=np.float32)[:, None]
    parts = batch.split(depth)
    for read in (lambda x: x.seq_indices, lambda x: x.cache_slots(), lambda x: x.image_embeds):
        joined = np.concatenate([read(part) for part in parts if read(part) is not None])
        assert joined.tolist() == read(batch).tolist()
    assert len(parts) <= depth
    if len(set(lengths)) == 1:
        assert len(parts) == min(depth, len(lengths))
