"""Exporting encoders, heads and sentence-transformers folders."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from support import tiny
from support.encoders import SEQUENCE, TEXTS, WIDTH, Reference, save_encoder
from support.oracle import error
from support.pretend_gpu import pretend_gpu
from support.stepping import loader
from triptych import TriptychError
from triptych_backend.engine.encoding import Tokens, padded
from triptych_backend.pooling.heads import Finish, Heads
from triptych_backend.pooling.methods import Pooling
from triptych_export.checkpoint import open_checkpoint
from triptych_export.export import ExportOptions, export
from triptych_export.poolers.classifier import describe_head
from triptych_export.verify import verify

FLAGS = [
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
]


def on_torch(source, repository, **options):
    return export(str(source), repository, ExportOptions(runtime="torch", **options))


def old_layout(folder, base, flags, extra=None):
    shutil.copytree(base, folder)
    kinds = [("Transformer", ""), ("Pooling", "1_Pooling"), *filter(None, [extra])]
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    pooling = {f"pooling_mode_{flag}": flag in flags for flag in FLAGS}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": WIDTH, **pooling})
    )
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 50, "do_lower_case": false}'
    )
    return folder


@pytest.mark.parametrize("flags", [[flag] for flag in FLAGS] + [FLAGS[::-1]])
def test_the_old_layouts_pooling_modes_equal_sentence_transformers(checkpoints, tmp_path, flags):
    source = old_layout(tmp_path / "old", checkpoints / "plain", flags)
    manifest = on_torch(source, tmp_path / "out", skip_verify=True)
    states = Reference(source).hidden(TEXTS[2])
    finish = Finish(activate=manifest.pooler.normalize)
    ours = Heads.load(tmp_path / "out", manifest)(Pooling(manifest.pooling)(states, ()), finish)
    assert error(ours, SentenceTransformer(str(source)).encode(TEXTS[2:3])) <= 1e-5
    assert manifest.pooler.max_tokens == 50


def test_files_saved_on_windows_give_the_same_export(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints / "dense", tmp_path / "dense")
    clean = on_torch(source, tmp_path / "out")
    for path in source.rglob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    found = on_torch(source, tmp_path / "out")
    # Its identity is a digest of the source's bytes.
    assert replace(found, source=clean.source, export_id=clean.export_id) == clean


@pytest.mark.parametrize(
    ("config", "count", "activation"),
    [
        ({}, 1, "sigmoid"),
        ({}, 2, "softmax"),
        ({"problem_type": "regression"}, 1, "identity"),
        ({"problem_type": "multi_label_classification"}, 2, "sigmoid"),
        (
            {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
            1,
            "identity",
        ),
        (
            {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
            1,
            "tanh",
        ),
    ],
)
def test_the_activation_is_the_one_that_the_config_calls_for(tmp_path, config, count, activation):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert describe_head(open_checkpoint(str(tmp_path)), "classify", count).activation == activation


def without(prefix):
    return lambda weights: {key: one for key, one in weights.items() if not key.startswith(prefix)}


@pytest.mark.parametrize(
    ("name", "change", "options", "message"),
    [
        ("cross", {"weights": without("classifier")}, {}, "missing weights.*classifier.weight"),
        ("cross", {"weights": without("bert.pooler")}, {}, "missing weights.*pooler"),
        (
            "cross",
            {"config": {"sbert_ce_default_activation_function": "os.system"}},
            {},
            "os.system",
        ),
        ("cross", {}, {"pooling": "mean"}, "pools for itself"),
        ("cross", {}, {"logit_bias": float("nan")}, "--logit-bias must be finite"),
        ("cross", {}, {"head_dtype": "fp16"}, "fp32 or model"),
        ("plain", {}, {"logit_bias": 1}, "needs a classifier"),
        (
            "plain",
            {"config": {"model_type": "beit"}},
            {},
            "'beit', which is not a model of text alone",
        ),
        (
            "plain",
            {"config": {"model_type": "altclip", "vision_config": {}}},
            {},
            "not a model of text alone.* models of images: .*BLIP-2.*DeepSeek-OCR-2",
        ),
        (
            "plain",
            {"config": {"quantization_config": {"quant_method": "awq"}}},
            {},
            r"quantised \(awq",
        ),
        ("plain", {}, {"head": "gpt-cross"}, "the head takes 48 values.* gives it 32"),
        ("gpt-cross", {}, {"head": "cross"}, "cross is not a head"),
    ],
)
def test_a_wrong_checkpoint_or_flag_is_refused(
    checkpoints, tmp_path, name, change, options, message
):
    source = tiny.variant(checkpoints / name, tmp_path / name, **change)
    if "head" in options:
        options = {"head": str(checkpoints / options["head"])}
    with pytest.raises(TriptychError, match=message):
        on_torch(source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("extra", "message"), [(("LSTM", "2"), "not implemented"), (("Dense", "../x"), "outside")]
)
def test_a_module_that_we_lack_is_refused_not_skipped(checkpoints, tmp_path, extra, message):
    with pytest.raises(TriptychError, match=message):
        on_torch(old_layout(tmp_path / "old", checkpoints / "plain", [], extra), tmp_path / "out")


@pytest.mark.parametrize(
    "saved", [{"modality_config": {"message": {}}}, {"processing_kwargs": {"text": {}}}]
)
def test_a_template_that_we_would_not_apply_is_refused(checkpoints, tmp_path, saved):
    source = shutil.copytree(checkpoints / "dense", tmp_path / "dense")
    tiny.edit_json(source / "sentence_bert_config.json", **saved)
    with pytest.raises(TriptychError, match=next(iter(saved))):
        on_torch(source, tmp_path / "out")


@pytest.mark.parametrize("names", [None, ["BertForMyOwnThing"]])
@pytest.mark.parametrize(("name", "task"), [("cross", "classify"), ("tags", "token_classify")])
def test_a_head_that_the_config_does_not_name_is_not_dropped(
    checkpoints, tmp_path, name, task, names
):
    source = tiny.variant(checkpoints / name, tmp_path / name, {"architectures": names})
    assert on_torch(source, tmp_path / "out", skip_verify=True).pooler.head.task == task


def test_a_model_with_one_segment_is_given_no_segment_ids(tmp_path):
    source = save_encoder(tmp_path / "one", auto_class=SEQUENCE, type_vocab_size=1)
    assert on_torch(source, tmp_path / "out").encoder.inputs == ["input_ids", "attention_mask"]


def test_a_gpt2_sentence_model_keeps_its_maximum_length(tiny_gpt2, tmp_path):
    layers = [
        modules.Transformer(str(tiny_gpt2), max_seq_length=20),
        modules.Pooling(tiny.WIDTH, "weightedmean"),
    ]
    SentenceTransformer(modules=layers).save(str(tmp_path / "gpt"), create_model_card=False)
    manifest = on_torch(tmp_path / "gpt", tmp_path / "out", skip_verify=True)
    assert (manifest.pooler.max_tokens, manifest.pooling) == (20, "weighted_mean")


def test_an_unused_pooler_may_be_missing_and_a_bare_head_attaches(checkpoints, tmp_path):
    source = tiny.variant(checkpoints / "plain", tmp_path / "plain", weights=without("pooler"))
    (head := tmp_path / "head").mkdir()
    (head / "config.json").write_text('{"id2label": {"1": "yes", "0": "no"}}')
    save_file({"classifier.weight": torch.eye(2, WIDTH)}, head / "model.safetensors")
    manifest = on_torch(source, tmp_path / "out", head=str(head), pooling="mean")
    rows = np.float32([[1, 3] + [9] * (WIDTH - 2)])
    assert Heads.load(tmp_path / "out", manifest)(rows, Finish(True, False)).tolist() == [[1, 3]]
    assert (manifest.pooler.head.labels, len(manifest.fidelity)) == (["no", "yes"], 4)


REMOTE = """
import pathlib, torch, transformers
pathlib.Path({marker!r}).touch()

class OddConfig(transformers.BertConfig):
    model_type = "odd"

class OddForSequenceClassification(transformers.BertPreTrainedModel):
    config_class = OddConfig

    def __init__(self, config):
        super().__init__(config)
        self.bert = transformers.BertModel(config)
        self.classifier = torch.nn.Linear(config.hidden_size, 1)
        self.post_init()

    def forward(self, input_ids, attention_mask):
        states = self.bert(input_ids, attention_mask)[0]
        # Python values, which no tracer can follow.
        counts = attention_mask.sum(1).tolist()
        rows = [row[: int(count)].amax(0) for row, count in zip(states, counts)]
        logits = self.classifier(torch.stack(rows))
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=logits)
"""


@pytest.mark.slow
def test_remote_code_runs_only_when_trusted_and_falls_back_to_torch(checkpoints, tmp_path, capfd):
    classes = {"AutoConfig": "odd.OddConfig", SEQUENCE: "odd.OddForSequenceClassification"}
    config = {"model_type": "odd", "auto_map": classes, "architectures": [classes[SEQUENCE][4:]]}
    source = tiny.variant(checkpoints / "cross", tmp_path / "odd", config)
    (source / "odd.py").write_text(REMOTE.format(marker=str(tmp_path / "ran")))
    with pytest.raises(TriptychError, match="--trust-remote-code"):
        export(str(source), tmp_path / "out", ExportOptions())
    assert not (tmp_path / "ran").exists()

    manifest = export(str(source), tmp_path / "out", ExportOptions(trust_remote_code=True))
    assert (manifest.runtime, {one.passed for one in manifest.fidelity}) == ("torch", {True})
    assert "Falling back to the torch runtime: odd does not trace" in capfd.readouterr().err
    assert (tmp_path / "out/odd_encode/1/encoder.checkpoint/odd.py").is_file()
    with pytest.raises(TriptychError, match="--trust-remote-code"):
        list(verify(tmp_path / "out"))


def test_a_corrupt_weight_fails_every_line(tmp_path):
    source = save_encoder(tmp_path / "three", auto_class=SEQUENCE, num_labels=3)
    manifest = on_torch(source, tmp_path / "out", precision="fp16")
    assert [one.passed for one in manifest.fidelity] == [True] * 5

    def spoil(weights):
        weights["bert.encoder.layer.1.output.LayerNorm.weight"] *= -9

    stored = tmp_path / "out/three_encode/1/encoder.checkpoint"
    shutil.copy(
        tiny.variant(stored, tmp_path / "spoilt", weights=spoil) / "model.safetensors", stored
    )
    (manifest,) = verify(tmp_path / "out")
    assert [one.passed for one in manifest.fidelity] == [True] + [False] * 4


@pytest.mark.parametrize("name", ["cross", "gpt-cross"])
def test_a_head_is_fp32_unless_the_models_type_is_asked_for(checkpoints, tmp_path, name):
    def is_fp16(head_dtype):
        manifest = on_torch(checkpoints / name, tmp_path, precision="fp16", head_dtype=head_dtype)
        if not manifest.generates:
            batch = padded([Tokens([0, n, 2]) for n in range(5, 15)], manifest.encoder)
            logits = loader(tmp_path, manifest).encoder()(batch, ["logits"])["logits"]
        else:
            rows = np.random.default_rng(0).normal(size=(10, tiny.WIDTH)).astype(np.float32)
            logits = Heads.load(tmp_path, manifest)(rows, Finish(True, False))
        return (logits == logits.astype(np.float16)).all()

    assert (is_fp16("fp32"), is_fp16("model")) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize(("head_dtype", "products"), [("fp32", 12), ("model", 14)])
def test_int8_converts_every_product_of_the_body_and_attention_is_fused(
    checkpoints, tmp_path, root, head_dtype, products
):
    export(
        str(checkpoints / "cross"), tmp_path, ExportOptions(precision="int8", head_dtype=head_dtype)
    )
    path = tmp_path / "cross_encode/1/encoder.onnx"
    kinds = Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)
    assert (kinds["MatMulNBits"], kinds["Attention"], kinds["Softmax"]) == (products, 2, 0)
    assert b"site-packages" not in path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_an_encoder_builds_an_engine_and_runs_through_the_double(tmp_path, precision):
    source = save_encoder(tmp_path / "long", auto_class=SEQUENCE, max_position_embeddings=200)
    settings = {"max_batch_sequences": 4, "max_batch_tokens": 400}
    options = ExportOptions(None, "tensorrt", precision, settings=settings)
    manifest, reference = (
        export(str(source), tmp_path / "out", options),
        Reference(source, SEQUENCE),
    )
    with pretend_gpu(tmp_path / "out"):
        encoder = loader(tmp_path / "out", manifest).encoder()
    for lengths in ([1], [1, 125, 126, 9, 9], [1, 127, 198]):
        texts = ["a " * length for length in lengths]
        batch = padded(
            [Tokens(reference.tokenizer.encode(text)) for text in texts], manifest.encoder
        )
        found = encoder(batch, ["hidden", "logits"])
        for text, hidden, logits in zip(texts, found["hidden"], found["logits"], strict=True):
            theirs = reference.hidden(text)
            assert error(hidden[: len(theirs)], theirs) <= 0.03
            assert np.abs(logits - reference.logits(text).numpy()).max() <= 0.02
