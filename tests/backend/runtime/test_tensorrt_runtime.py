"""The calls to TensorRT, against a double that is as strict as the real one."""

import shutil
from dataclasses import replace

import pytest
import torch

from support import fake_tensorrt
from support.pretend_gpu import pretend_gpu
from support.stepping import loader
from triptych import TriptychError
from triptych_backend.runtime.tensorrt.engine import TensorRtEngine
from triptych_contract.manifest import Build, read_manifest

REBUILD = "triptych export SOURCE --out REPO --name eyes --runtime tensorrt"


@pytest.fixture(scope="module")
def repository(tiny_export):
    return tiny_export("tensorrt")


@pytest.fixture(scope="module")
def manifest(repository):
    return read_manifest(repository, "eyes")


@pytest.fixture(params=["tensorrt", "tensorrt_rtx"])
def projection(request, repository, manifest):
    manifest = replace(manifest, build=Build("L4", f"{request.param} 1"))
    with pretend_gpu(repository, "L4", request.param, version="1") as device:
        return TensorRtEngine(repository / "eyes_projection/1/projection.plan", manifest, device)


def buffers(images, dtype=torch.float32):
    return {
        "queries": torch.ones(images, 8, 384, dtype=dtype),
        "image_rows": torch.zeros(images, 8, 48),
    }


@pytest.mark.parametrize(
    ("tensors", "refused"),
    [
        (buffers(9), "queries's shape"),
        (buffers(2, torch.float16), "queries's type"),
        ({**buffers(2), "queries": torch.ones(2, 384, 8).mT}, "queries's type"),
        ({**buffers(2), "queries": torch.ones(2 * 8 * 384 + 1)[1:].view(2, 8, 384)}, "address"),
        ({**buffers(2), "image_rows": torch.ones(1, 8, 48)}, "the buffer for image_rows"),
    ],
)
def test_a_wrong_binding_is_refused(projection, tensors, refused):
    with pytest.raises(TriptychError, match=refused):
        projection.bind(0, tensors, keep=True)


@pytest.mark.parametrize("left_out", [None, "set_input_shape", "set_tensor_address"])
def test_the_double_runs_only_with_every_shape_and_address(projection, left_out):
    context, tensors = projection._context(0), buffers(2)
    context.set_tensor_address("image_rows", tensors["image_rows"].data_ptr())
    calls = {"set_input_shape": (2, 8, 384), "set_tensor_address": tensors["queries"].data_ptr()}
    for name in calls.keys() - {left_out}:
        assert getattr(context, name)("queries", calls[name])
    assert context.execute_async_v3(7) == tensors["image_rows"].any() == (left_out is None)


def test_the_double_holds_calls_to_the_real_signatures(projection):
    context = projection._context(0)
    with pytest.raises(TypeError, match="does not take"):
        context.set_device_memory(256)
    with pytest.raises(TypeError, match="does not take"):
        context.set_tensor_address(0, 256)
    with pytest.raises(AttributeError):
        fake_tensorrt.check_call("IExecutionContext", "execute_async_v2", ([], 7))


@pytest.mark.parametrize(
    ("build", "here", "message"),
    [
        (
            Build(None, "tensorrt_rtx 0.9"),
            {"version": "1.0"},
            "tensorrt_rtx 0.9, and here it is 1.0",
        ),
        (Build("A", "tensorrt 11.0"), {}, "tensorrt 11.0, and here it does not import"),
        (
            Build("NVIDIA H100", "tensorrt 11.0"),
            {"package": "tensorrt", "version": "11.0", "name": "NVIDIA L4"},
            "for NVIDIA H100, and here the GPU is NVIDIA L4",
        ),
        (Build(None, "os 1"), {}, "an unknown TensorRT"),
    ],
)
def test_a_mismatch_at_load_says_how_to_rebuild(repository, manifest, build, here, message):
    with (
        pretend_gpu(repository, **here),
        pytest.raises(TriptychError, match=f"{message}.*{REBUILD}"),
    ):
        loader(repository, replace(manifest, build=build)).runner()


def test_with_no_gpu_the_real_package_is_never_asked_to_load(repository, manifest):
    with pytest.raises(TriptychError, match=r"no GPU here.*--runtime onnxruntime"):
        loader(repository).runner()


def test_a_damaged_or_missing_plan_says_how_to_rebuild(repository, manifest, tmp_path):
    copy = shutil.copytree(repository, tmp_path / "copy")
    plan = copy / "eyes/1/language_model.plan"
    for damage in (lambda: plan.write_bytes(b"half a plan"), plan.unlink):
        damage()
        with pretend_gpu(repository), pytest.raises(TriptychError, match=f"{plan.name}.*{REBUILD}"):
            loader(copy).runner()


def test_a_limit_past_the_profiles_says_how_to_rebuild(repository, manifest):
    advice = f"up to 32; .*{REBUILD} --set max_batch_sequences=33"
    with pretend_gpu(repository), pytest.raises(TriptychError, match=advice):
        loader(repository, max_batch_sequences=33).runner()
