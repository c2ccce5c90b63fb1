"""A tower in bf16 inside an export for ONNX Runtime."""

import numpy as np
import pytest

from support import image_encoders
from support.oracle import error
from support.stepping import loader
from triptych_backend.runtime.torch import amx
from triptych_contract import layout
from triptych_export import components
from triptych_export.export import ExportOptions, export

PIXELS = np.random.default_rng(0).uniform(-1, 1, (5, 3, 32, 32)).astype(np.float32)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return str(image_encoders.save_dinov2(tmp_path_factory.mktemp("amx") / "tower"))


@pytest.fixture(autouse=True)
def at_any_size_and_on_any_processor(monkeypatch):
    monkeypatch.setattr(components, "amx_pays", lambda _: True)


def vectors(repository):
    return loader(repository).stage_graphs(layout.VISION_ENCODER)(PIXELS)


@pytest.mark.parametrize("with_amx", [True, False])
def test_it_is_close_to_fp32_with_amx_and_without(source, tmp_path, monkeypatch, with_amx):
    if with_amx and not amx.can_use_amx():
        pytest.skip("this processor has no AMX")
    monkeypatch.setattr(amx, "can_use_amx", lambda: with_amx)
    monkeypatch.setattr(amx, "_PIXELS_PER_RUN", 2 * 32 * 32)
    manifest = export(source, tmp_path / "auto", ExportOptions())
    export(source, tmp_path / "exact", ExportOptions(precision="fp32"))
    assert manifest.precisions == {"vision_tower": "bf16", "image_head": "fp32"}
    assert 1e-4 < error(vectors(tmp_path / "auto"), vectors(tmp_path / "exact")) <= 0.03


def test_a_tower_that_fails_in_bf16_leaves_no_file_behind(source, tmp_path, monkeypatch):
    run = amx.AmxGraph.__call__
    monkeypatch.setattr(amx.AmxGraph, "__call__", lambda self, batch: run(self, -batch))
    assert export(source, tmp_path, ExportOptions()).precisions["vision_tower"] != "bf16"
    assert {path.name for path in tmp_path.glob("*/1/vision_tower*")} == {
        "vision_tower.onnx",
        "vision_tower.onnx.data",
    }


def test_int8_by_name_is_int8(source, tmp_path):
    manifest = export(source, tmp_path, ExportOptions(precision="int8", skip_verify=True))
    assert manifest.quantization["vision_tower"].bits == 8
