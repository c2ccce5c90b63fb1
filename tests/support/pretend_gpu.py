"""Running the device runtimes as a GPU would: captured, and with TensorRT's double."""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import fake_tensorrt, quick_kernels
from support.graph_capture import CapturingDevice
from triptych_backend.runtime.device import hardware
from triptych_backend.runtime.tensorrt import engine as tensorrt_engine

_PRETEND = """import os, sys
os.environ["TRITON_INTERPRET"] = "1"
sys.path.insert(0, {tests!r})
from support.pretend_gpu import pretend_gpu
pretending = pretend_gpu({repository!r})
pretending.__enter__()
"""


@contextmanager
def pretend_gpu(
    repository, name="Pretend GPU", package="tensorrt_rtx", interpreted=False, **options
):
    """Yields the device. What is loaded inside goes on working outside.

    The kernels that are captured are quick doubles, or if `interpreted` the real ones.
    """
    device = CapturingDevice()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, package, fake_tensorrt.module(repository, package, **options))
        patch.setattr(tensorrt_engine, "gpu_name", lambda: name)
        patch.setattr(hardware, "open_device", lambda settings: device)
        if not interpreted:
            quick_kernels.install(patch)
        yield device


def pretending_copy(repository, folder):
    """A copy of a repository whose stages with engines pretend, inside Triton."""
    shutil.copytree(repository, folder)
    start = _PRETEND.format(tests=str(Path(__file__).parents[1]), repository=str(folder))
    for stage in {plan.parent for plan in folder.rglob("*.plan")}:
        (stage / "model.py").write_text(start + (stage / "model.py").read_text())
    return folder
