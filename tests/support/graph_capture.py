"""A CUDA graph's rules, on the CPU.

Capturing records each kernel with the very tensors and numbers that it was given. Replaying runs
those kernels again and no Python, so whatever a step decided on the host is frozen, as on a GPU.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from triptych_backend.runtime.device.hardware import Device

_HOST_TRAFFIC = {"item", "tolist", "numpy", "cpu", "tensor", "as_tensor", "__bool__", "__array__"}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotCapturable(AssertionError):
    pass


class _NoHostTraffic(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in _HOST_TRAFFIC:
            raise NotCapturable(function.__name__)
        return function(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = _DATA_DEPENDENT & set(op.tags) or op is torch.ops.aten.lift_fresh.default
        if waits:
            raise NotCapturable(op)
        result = op(*args, **kwargs)

        def kernel():
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.kernels.append(kernel)
        return result


@contextmanager
def _as_in_a_capture():
    """Kernels in the Triton language are recorded, and libraries that ask are told of it."""
    run = InterpretedFunction.run

    def record(kernel, *arguments, **options):
        launch(lambda: run(kernel, *arguments, **options))

    with (
        mock.patch.object(InterpretedFunction, "run", record),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
    ):
        yield


class CapturingDevice(Device):
    """As on a GPU, downloads hold nonsense until waited for, and graphs share their memory."""

    name = "a pretend GPU"
    captures = True
    works_apart = True
    runs_kernels = True
    stream_handle = 7
    recording = None

    def __init__(self):
        self.counts = Counter()
        self._downloads = []
        self._last_result = ()

    def upload(self, array, into=None):
        if CapturingDevice.recording is not None:
            raise NotCapturable("upload")
        return super().upload(array, into)

    def download(self, tensor):
        self._downloads.append((torch.full_like(tensor, -7), tensor.clone()))
        return self._downloads[-1][0]

    def mark(self):
        downloads, self._downloads = self._downloads, []

        def wait():
            self.counts["synchronize"] += 1
            for host, values in downloads:
                host.copy_(values)

        return wait

    def capture(self, work):
        self.counts["capture"] += 1
        work()
        kernels = CapturingDevice.recording = []
        try:
            with _as_in_a_capture(), _NoHostTraffic(), _Recorder(kernels):
                result = work()
        finally:
            CapturingDevice.recording = None

        def replay():
            for tensor in tree_leaves(self._last_result):
                tensor.fill_(-7)
            self._last_result = result
            self.counts["replay"] += 1
            for kernel in kernels:
                kernel()
            return result

        replay.work = work
        return replay


def launch(kernel):
    """For work that torch does not see: run it now, or record it if a capture is under way."""
    if CapturingDevice.recording is None:
        kernel()
    else:
        CapturingDevice.recording.append(kernel)
