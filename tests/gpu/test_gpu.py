"""The real thing. Only the last test needs the model hub."""

import random

import pytest
import torch

from support import blip2, deepseek, parity, recalling, tiny
from support.encoders import SEQUENCE, TEXTS, Reference, save_encoder
from support.oracle import Oracle
from support.serving import served
from support.stepping import Bench
from triptych import TriptychError
from triptych_backend.engine.sampling import Sampling
from triptych_backend.runtime.device.hardware import gpu_name
from triptych_backend.runtime.torch import kernel_steps
from triptych_export.engines.building import installed_tensorrt
from triptych_export.export import ExportOptions, export
from triptych_export.samples import drawings, random_weights
from triptych_export.sources import open_source
from triptych_models.families.gpt2 import Gpt2Config

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="session", params=["torch", "tensorrt"])
def runtime(request):
    if not (gpu := gpu_name()):
        pytest.skip("torch sees no GPU")
    if request.param == "tensorrt":
        try:
            installed_tensorrt(gpu)
        except TriptychError as error:
            pytest.skip(str(error))
    return request.param


@pytest.mark.parametrize("cuda_graphs", [1, 0])
def test_fp32_equals_transformers(runtime, tiny_export, tiny_bridge, cuda_graphs, capfd):
    settings = {"cuda_graphs": cuda_graphs, "max_mixed_prefill_tokens": 40}
    with served(tiny_export(runtime), **settings) as server:
        parity.check_generation(server.client, "eyes", Oracle(tiny_bridge))
        parity.check_vectors(server.client, "eyes", Oracle(tiny_bridge), 1e-4)
        parity.check_a_bad_id_harms_nobody(server.client, "eyes")
    said = capfd.readouterr().err
    assert "failed" not in said
    assert runtime != "torch" or "with attention kernels" in said


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_is_within_the_gate(runtime, tiny_export, tiny_bridge, precision):
    with served(tiny_export(runtime, precision)) as server:
        parity.check_vectors(server.client, "eyes", Oracle(tiny_bridge), 0.03)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_an_encoder_is_within_the_gate(runtime, tmp_path, precision):
    if (runtime, precision) == ("torch", "int8"):
        pytest.skip("the torch runtime has no int8")
    source = save_encoder(tmp_path / "cross", auto_class=SEQUENCE, num_labels=1)
    manifest = export(str(source), tmp_path / "out", ExportOptions(None, runtime, precision))
    with served(tmp_path / "out") as server:
        ours = server.client.score("cross", "a", TEXTS).tolist()
    theirs = [Reference(source, SEQUENCE).logits("a", text).sigmoid().item() for text in TEXTS]
    assert manifest.runtime == runtime
    assert ours == pytest.approx(theirs, abs=1e-4 if precision == "fp32" else 0.02)


def test_random_weights_of_gpt2s_size_pass_the_gate_in_fp16(runtime, tmp_path):
    source = random_weights.save_language_model(tmp_path / "random", Gpt2Config())
    manifest = export(str(source), tmp_path / "out", ExportOptions(runtime=runtime))
    assert (manifest.precisions, manifest.build.gpu) == ({"language_model": "fp16"}, gpu_name())


@pytest.mark.parametrize("save", [deepseek.save_llama, deepseek.save_ocr, blip2.save_t5])
def test_other_families_pass_the_gate_with_no_fallback(runtime, save, tmp_path, caplog):
    export(str(save(tmp_path / "model")), tmp_path / "out", ExportOptions(None, runtime, "fp32"))
    assert "failed" not in caplog.text


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_crowded_cache_gives_each_its_own_text(runtime, tmp_path, drafts):
    source, draw = str(recalling.save(tmp_path / "lm")), random.Random(0)
    export(source, tmp_path / "out", ExportOptions(None, runtime, "fp16", skip_verify=True))
    bench = Bench(tmp_path / "out", cache_tokens=4096, draft_tokens=drafts)
    shared = draw.choices(range(256), k=150)
    prompts = [shared + draw.choices(range(256), k=draw.randint(1, 500)) for _ in range(48)]
    asked = [bench.generate(ids, 300, num_samples=2) for ids in prompts]
    bench.drain()
    assert bench.engine.scheduler.num_preemptions > 0
    for ids, answer in zip(prompts, asked, strict=True):
        assert answer.ids == answer.sample(1).token_ids == recalling.text_after(ids, 300)


def test_a_seed_gives_the_tokens_that_it_gives_on_the_cpu(runtime, tiny_export, eyes_repository):
    sampling, found = Sampling(2.0, top_k=100, top_p=0.95, seed=5, presence_penalty=1), []
    for bench in (Bench(tiny_export(runtime)), Bench(eyes_repository)):
        found.append(bench.generate([1, 2], 30, sampling=sampling, eos_ids=[7], min_tokens=30))
        bench.drain()
    assert found[0].ids == found[1].ids


def test_after_a_capture_that_cuda_refuses_plain_torch_serves(runtime, tiny_export, caplog):
    if runtime != "torch":
        pytest.skip("only the paged path has kernels")
    plain, likeliest = Bench(tiny_export(runtime), gpu_kernels=0), kernel_steps.likeliest_tokens
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_steps, "likeliest_tokens", lambda x: likeliest(x + x[0, 0].item()))
        fallen_back = Bench(tiny_export(runtime))
    assert "a capture failed" in caplog.text
    found = [bench.generate([1, 2, 3], 20) for bench in (plain, fallen_back)]
    plain.drain()
    fallen_back.drain()
    assert found[0].ids == found[1].ids


@pytest.mark.parametrize("split", ["tensor_parallel", "pipeline_parallel"])
def test_two_gpus_pass_the_gate(tmp_path, split):
    if torch.cuda.device_count() < 2:
        pytest.skip("torch sees fewer than two GPUs")
    source = str(tiny.save_gpt2(tmp_path / "even", n_head=4))
    manifest = export(
        source, tmp_path / "out", ExportOptions(None, "torch", "fp32", settings={split: 2})
    )
    assert {one.passed for one in manifest.fidelity} == {True}


def test_starter_captions(runtime, tmp_path):
    try:
        open_source("starter")
    except TriptychError as error:
        pytest.skip(str(error))
    precisions = ["fp16", "bf16"]
    for name in precisions:
        export("starter", tmp_path, ExportOptions(name, runtime, name))
    with served(tmp_path, max_batch_sequences=4) as server:
        captions = {server.client.generate(n, image=drawings.stop_sign()).text for n in precisions}
    assert captions == {"a photo of a stop sign"}
