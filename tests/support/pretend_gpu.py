"""Running the device runtimes as a GPU would: captured, and with TensorRT's double."""

import sys
from contextlib import contextmanager

import pytest

from support import fake_tensorrt
from support.graph_capture import CapturingDevice
from triptych_backend.runtime.device import loading, tensorrt_engine


@contextmanager
def pretend_gpu(repository, name="Pretend GPU", package="tensorrt_rtx", **options):
    """Yields the device. What is loaded inside goes on working outside."""
    device = CapturingDevice()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, package, fake_tensorrt.module(repository, package, **options))
        patch.setattr(tensorrt_engine, "gpu_name", lambda: name)
        patch.setattr(loading, "open_device", lambda settings: device)
        yield device
