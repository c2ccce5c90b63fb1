"""Where a server runs its models, and what it says of that as it starts."""

import shutil
from dataclasses import replace

import pytest

from support.serving import serving, wait_until
from triptych import TriptychError
from triptych_backend.runtime.loading import Loader
from triptych_backend.runtime.protocol import Export
from triptych_contract.manifest import read_manifest
from triptych_contract.settings import Settings

# What a stage does on a machine whose GPU torch can use, after a library's complaint.
ON_A_GPU = """import warnings
from triptych_backend.runtime.device import hardware
def open_device(settings):
    warnings.warn("the driver is old")
    device = hardware.Device()
    device.name = "Pretend GPU"
    return device
hardware.open_device, hardware.gpu_name = open_device, lambda: "Pretend GPU"
"""


@pytest.fixture
def stored(root):
    """Holds `gpu`, which was exported for an H100."""
    return root / "tests/formats/v3/devices"


def test_a_gpu_export_runs_on_the_cpu_only_when_that_is_asked_for(stored):
    export = Export(stored, read_manifest(stored, "gpu"), Settings.of(cache_tokens=256))
    with pytest.raises(TriptychError, match=r"H100.*--set cpu_fallback=1"):
        Loader(export).runner()
    asked = replace(export, settings=export.settings.changed({"cpu_fallback": True}))
    assert Loader(asked).runner().info.device.startswith("the CPU")


@pytest.mark.slow
def test_ready_names_the_device_and_warnings_at_start_are_shown(stored, tmp_path, capfd):
    shutil.copy(stored / "gpu.manifest.json", tmp_path)
    for folder in filter(lambda path: path.is_dir(), stored.glob("gpu*")):
        shutil.copytree(folder, tmp_path / folder.name)
    model = tmp_path / "gpu/1/model.py"
    model.write_text(ON_A_GPU + model.read_text())
    said = []

    def has_said_ready():
        said.append(capfd.readouterr().err)
        return "Ready" in "".join(said)

    with serving(tmp_path, "--set=cache_tokens=256"):
        wait_until(has_said_ready)
    assert "the driver is old" in "".join(said)
    assert "Ready: gpu (torch on Pretend GPU)" in "".join(said)
