"""Half precision: what goes wrong in it, and that ours does not."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

from support import parity, tiny
from support.oracle import Oracle, error
from triptych import TriptychError
from triptych_contract.manifest import read_manifest
from triptych_export.bridge.stored import DESCRIPTION
from triptych_export.engines.simulation import SimulatedEngine
from triptych_export.export import ExportOptions, export
from triptych_export.gate.language_runner import LanguageRunner
from triptych_export.gate.running import image_graphs
from triptych_export.gate.texts import Sample
from triptych_export.lowering.writer import GraphWriter

pytestmark = pytest.mark.slow

RUNTIMES = ["torch", "tensorrt"]


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_passes_the_gate_and_is_really_rounded(tiny_export, runtime, precision):
    manifest = read_manifest(tiny_export(runtime, precision), "eyes")
    found = {one.name: one for one in manifest.fidelity}
    assert {manifest.precisions[g] for g in ("vision_tower", "language_model")} == {precision}
    assert [one.passed for one in found.values()] == [True] * 12
    assert found["hidden states: relative L2 error"].value > 1e-4


@pytest.mark.parametrize(
    ("precision", "half"), [("fp16", TensorProto.FLOAT16), ("bf16", TensorProto.BFLOAT16)]
)
def test_weights_are_half_and_norms_and_softmax_are_fp32(tiny_export, precision, half):
    for path in tiny_export("tensorrt", precision).rglob("*.onnx"):
        model = onnx.load(path, load_external_data=False)
        graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
        types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
        kinds = Counter((node.op_type, types[node.output[0]]) for node in graph.node)
        assert kinds["MatMul", half]
        assert not any(kinds[op, half] for op in ("LayerNormalization", "Softmax", "Pow"))
        assert {node.domain for node in graph.node} == {""}


def test_the_simulation_overflows_and_rounds_as_fp16_does(tmp_path):
    with GraphWriter(tmp_path / "square.onnx", {"": 19}) as writer:
        x = writer.node("Cast", writer.input("x", np.float32, (3,)), to=TensorProto.FLOAT16)
        back = writer.node("Div", writer.node("Mul", x, x), x)
        writer.output("y", (3,), writer.node("Cast", back, to=TensorProto.FLOAT))
    io = {"x": torch.tensor([3000, 1.0001, 0.3]), "y": torch.zeros(3)}
    SimulatedEngine(tmp_path / "square.plan").bind(0, io, keep=False)()
    half = io["x"].half()
    assert io["y"].tolist() == (half * half / half).tolist()
    assert io["y"][:2].tolist() == [np.inf, 1]


def with_outliers(size):
    """GPT-2 has residual channels near 3,000, MLP inputs past 40 and huge attention scores."""

    def change(weights):
        weights["transformer.h.0.mlp.c_proj.bias"][[5, 17]] = torch.tensor([size, -size / 2])
        weights["transformer.h.0.mlp.c_fc.bias"][3] = 64
        # The keys' bias is the same for every key, so this moves all of a row's scores to 90,000.
        weights["transformer.h.1.attn.c_attn.bias"][[0, tiny.WIDTH]] = 300
        weights["transformer.h.1.attn.c_attn.weight"][:, tiny.WIDTH] = 0

    return change


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_activations_as_large_as_gpt2s_do_not_overflow(tiny_gpt2, tmp_path, runtime):
    source = tiny.variant(tiny_gpt2, tmp_path / "loud", weights=with_outliers(3000))
    options = ExportOptions(runtime=runtime, precision="fp16", skip_verify=True)
    runner = LanguageRunner(tmp_path / "out", export(str(source), tmp_path / "out", options))
    oracle, text = Oracle(source), parity.TEXTS[-1]
    ids = oracle.tokenizer.encode(text)
    inside = oracle.model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1]
    hidden, logits = runner.read(Sample(ids))

    assert inside.abs().max() > 2900
    assert error(hidden.numpy(), oracle.hidden(text)) <= 0.003
    assert error(logits.log_softmax(-1).numpy(), oracle.logprobs(text)) <= 0.003


def test_what_overflows_fp16_is_refused_by_name_and_auto_goes_on_to_bf16(tiny_gpt2, tmp_path):
    source = str(tiny.variant(tiny_gpt2, tmp_path / "louder", weights=with_outliers(100_000)))
    with pytest.raises(TriptychError, match="fails the fidelity gate at --precision fp16"):
        export(source, tmp_path / "out", ExportOptions(runtime="torch", precision="fp16"))
    manifest = export(source, tmp_path / "out", ExportOptions(runtime="tensorrt"))
    assert manifest.precisions == {"language_model": "bf16"}


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_tower_whose_norms_would_overflow_keeps_its_features(tiny_bridge, tmp_path, runtime):
    def change(weights):
        weights["vit.embeddings.position_embeddings"][..., 7] = 1000

    tower = tiny.variant(tiny_bridge.parent / "vit", tmp_path / "vit", weights=change)
    source = tiny.variant(tiny_bridge, tmp_path / "eyes")
    tiny.edit_json(source / DESCRIPTION, vision={"source": str(tower), "revision": None})
    options = ExportOptions(runtime=runtime, precision="fp16", skip_verify=True)
    encode, project = image_graphs(tmp_path / "out", export(str(source), tmp_path / "out", options))
    oracle = Oracle(source)
    ours = project(encode(oracle.pixels(parity.PICTURES[0]).numpy())).ravel()
    theirs = oracle.image_rows(parity.PICTURES[0]).ravel()
    assert ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) >= 0.999


def test_the_qformer_stays_in_fp32_where_half_precision_fails(tiny_bridge, tmp_path):
    from safetensors.torch import load_file, save_file

    source = tiny.variant(tiny_bridge, tmp_path / "eyes")
    weights = load_file(tiny_bridge / "bridge.safetensors")
    weights["qformer.encoder.layer.0.intermediate_query.dense.bias"][:] = 60_000
    weights["qformer.encoder.layer.0.output_query.dense.weight"][0] = 1
    save_file(weights, source / "bridge.safetensors")
    manifest = export(str(source), tmp_path / "out", ExportOptions(None, "torch", "fp16"))
    assert (manifest.precisions["vision_tower"], manifest.precisions["qformer"]) == ("fp16", "fp32")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_short_text_beside_long_ones_is_finite_and_unchanged(tmp_path, runtime):
    source = tiny.save_gpt2(tmp_path / "long", n_positions=256)
    settings = {"max_batch_sequences": 4}
    options = ExportOptions(None, runtime, "fp16", skip_verify=True, settings=settings)
    runner = LanguageRunner(tmp_path / "out", export(str(source), tmp_path / "out", options))
    oracle = Oracle(source)
    for lengths in ((3, 127, 128), (129, 3, 140)):
        texts = [("abcdefg" * 20)[:length] for length in lengths]
        found = runner.read_together([Sample(oracle.tokenizer.encode(text)) for text in texts])
        for text, hidden in zip(texts, found, strict=True):
            assert error(hidden.numpy(), oracle.hidden(text)) <= 0.003
