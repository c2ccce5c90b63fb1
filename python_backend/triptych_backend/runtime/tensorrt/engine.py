"""Every call that the `tensorrt` runtime makes to TensorRT."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from triptych_backend.runtime.device.hardware import Device, gpu_name
from triptych_contract.errors import InternalError, TriptychError
from triptych_contract.manifest import Manifest
from triptych_contract.serving import rebuild_advice

# In order of preference. The second builds with no GPU, for any RTX card.
PACKAGES = ("tensorrt", "tensorrt_rtx")
_TYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT32": torch.int32,
    "INT64": torch.int64,
}


@dataclass(frozen=True)
class Port:
    """An engine's input or output. -1 in `shape` is a size that the profiles decide."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class LoadedEngine(Protocol):
    ports: dict[str, Port]

    def bind(self, profile: int, tensors: Mapping[str, Tensor], keep: bool) -> Callable[[], None]:
        """A call that runs on these tensors. Without `keep`, it lasts until the next such bind."""


def open_tensorrt(manifest: Manifest) -> Any:
    """The package that built this export's engines, once it is known that they fit this machine."""
    package, _, version = (manifest.build.tensorrt or "").partition(" ")

    def mismatch(built: str, here: str) -> TriptychError:
        return TriptychError(
            f"the engines of {manifest.name} were built {built}, and here {here}; "
            + rebuild_advice(manifest)
        )

    if package not in PACKAGES:
        raise mismatch("by an unknown TensorRT", "they cannot be loaded")
    try:
        trt = importlib.import_module(package)
    except (ImportError, OSError) as error:
        raise mismatch(f"with {package} {version}", f"it does not import ({error})") from error
    if trt.__version__ != version:
        raise mismatch(f"with {package} {version}", f"it is {trt.__version__}")
    gpu = gpu_name()
    if not gpu:
        raise TriptychError(
            f"{manifest.name} runs on TensorRT, and torch sees no GPU here (Docker: --gpus all); "
            "for the CPU, export it with --runtime onnxruntime"
        )
    if package == "tensorrt" and gpu != manifest.build.gpu:
        raise mismatch(f"for {manifest.build.gpu}", f"the GPU is {gpu}")
    return trt


@cache
def _runtime(trt: Any) -> tuple[Any, Any]:
    """TensorRT keeps the first logger for the whole process, and both must outlive the engines."""
    logger = trt.Logger(trt.Logger.WARNING)
    return trt.Runtime(logger), logger


class TensorRtEngine:
    """Each kept binding has an execution context, since a CUDA graph is tied to one's state.

    They run one after another on the device's stream, and so share their scratch memory.
    """

    def __init__(self, path: Path, manifest: Manifest, device: Device) -> None:
        trt = open_tensorrt(manifest)
        self._name = path.name
        self._device = device
        try:
            self._engine = engine = _runtime(trt)[0].deserialize_cuda_engine(path.read_bytes())
        except OSError as error:
            advice = rebuild_advice(manifest)
            raise TriptychError(f"cannot read {path} ({error.strerror}); {advice}") from error
        if engine is None:
            raise TriptychError(f"TensorRT cannot load {path}; {rebuild_advice(manifest)}")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._inputs = {n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT}
        self.ports = {
            name: Port(
                _TYPES[engine.get_tensor_dtype(name).name], tuple(engine.get_tensor_shape(name))
            )
            for name in names
        }
        size = max(1, engine.device_memory_size_v2)
        self._scratch = torch.empty(size, dtype=torch.uint8, device=device.where)
        self._reused: dict[int, Any] = {}
        self._context_options = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if kernels := getattr(trt, "DynamicShapesKernelSpecializationStrategy", None):
            # tensorrt-rtx compiles a shape's kernels at run time, and by default in the background,
            # so that a CUDA graph would keep its slow stand-ins.
            config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._context_options)
            config.dynamic_shapes_kernel_specialization_strategy = kernels.EAGER
            self._compiled = config.create_runtime_cache()
            config.set_runtime_cache(self._compiled)
            self._context_options = config

    def bind(self, profile: int, tensors: Mapping[str, Tensor], keep: bool) -> Callable[[], None]:
        if not keep and profile not in self._reused:
            self._reused[profile] = self._context(profile)
        context = self._context(profile) if keep else self._reused[profile]
        for name, port in self.ports.items():
            tensor, shape = tensors[name], tuple(tensors[name].shape)
            # TensorRT sees only an address, and would read anything as the type that it expects.
            self._check(tensor.dtype == port.dtype and tensor.is_contiguous(), f"{name}'s type")
            if name in self._inputs:
                self._check(context.set_input_shape(name, shape), f"{name}'s shape, {shape}")
            self._check(context.set_tensor_address(name, tensor.data_ptr()), f"{name}'s address")
        for name in self.ports.keys() - self._inputs:
            fits = tuple(context.get_tensor_shape(name)) == tuple(tensors[name].shape)
            self._check(fits, f"the shape of the buffer for {name}")
        return lambda: self._check(context.execute_async_v3(self._device.stream_handle), "the run")

    def _context(self, profile: int) -> Any:
        context = self._engine.create_execution_context(self._context_options)
        self._check(context is not None, "another execution context")
        chosen = context.set_optimization_profile_async(profile, self._device.stream_handle)
        self._check(chosen, f"profile {profile}")
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        return context

    def _check(self, accepted: bool, what: str) -> None:
        if not accepted:
            raise InternalError(
                f"{self._name} refused {what}; the server's log has TensorRT's words"
            )
