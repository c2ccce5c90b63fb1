"""GPT-2 checkpoints as people save them: exported faithfully, or refused by name."""

import json

import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file

from support import tiny
from support.oracle import Oracle
from support.serving import run_cli, served
from triptych import InvalidRequest, TriptychError
from triptych_export.checkpoint import open_checkpoint
from triptych_export.export import ExportOptions, export
from triptych_export.tokenizer import chat_format, open_tokenizer

FP32 = ExportOptions(precision="fp32")
C_FC = "transformer.h.1.mlp.c_fc.weight"


def assert_faithful(source, repository):
    manifest = export(str(source), repository, FP32)
    assert len(manifest.fidelity) >= 3
    assert all(one.passed for one in manifest.fidelity)
    return manifest


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": False},
        {"scale_attn_weights": False},
        {"n_inner": 20, "layer_norm_epsilon": 1e-2, "activation_function": "relu"},
        {"activation_function": "gelu", "vocab_size": 320},
        {"activation_function": "silu", "n_embd": 30, "n_positions": 16, "n_layer": 1},
    ],
    ids=str,
)
def test_config_options_are_honoured(tmp_path, changes):
    assert_faithful(tiny.save_gpt2(tmp_path / "model", **changes), tmp_path / "out")


@pytest.mark.parametrize(
    "weights",
    [
        lambda t: {k.removeprefix("transformer."): v for k, v in t.items()},
        lambda t: {**t, "transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8)},
        lambda t: {**t, "lm_head.weight": t["transformer.wte.weight"].clone()},
        lambda t: {k.replace("transformer.wte", "lm_head"): v for k, v in t.items()},
        lambda t: {k: v.half() for k, v in t.items()},
        lambda t: {k: v.bfloat16() for k, v in t.items()},
    ],
    ids=["bare keys", "stale mask", "both tied names", "head name only", "fp16", "bf16"],
)
def test_ways_of_storing_weights(tiny_gpt2, tmp_path, weights):
    assert_faithful(tiny.variant(tiny_gpt2, tmp_path / "model", weights=weights), tmp_path / "out")


@pytest.mark.parametrize("layout", ["shards", "pickle", "old pickle", "config with BOM"])
def test_ways_of_storing_files(tiny_gpt2, words_repository, tmp_path, layout):
    folder = tiny.variant(tiny_gpt2, tmp_path / "words")
    if layout == "config with BOM":
        for path in folder.glob("*.json"):
            path.write_text(path.read_text().replace("\n", "\r\n"), "utf-8-sig")
    else:
        (folder / "model.safetensors").unlink()
    if layout == "shards":
        model = transformers.GPT2LMHeadModel.from_pretrained(tiny_gpt2)
        model.save_pretrained(folder, max_shard_size="100KB")
    elif "pickle" in layout:
        tensors, newer = load_file(tiny_gpt2 / "model.safetensors"), layout == "pickle"
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=newer)
    assert_faithful(folder, tmp_path / "out")
    data = "words/1/language_model.onnx.data"
    assert (tmp_path / "out" / data).read_bytes() == (words_repository / data).read_bytes()


@pytest.mark.parametrize(
    ("config", "weights", "cause"),
    [
        ({"add_cross_attention": True}, None, "add_cross_attention"),
        ({"scale_attn_by_inverse_layer_idx": True}, None, "scale_attn_by_inverse_layer_idx"),
        ({"reorder_and_upcast_attn": True}, None, "reorder_and_upcast_attn"),
        ({"activation_function": "mish"}, None, "activation 'mish'"),
        ({"model_type": "vicuna"}, None, "model_type 'vicuna'"),
        ({"n_head": 5}, None, "5 heads"),
        ({"n_layer": "two"}, None, "n_layer cannot be 'two'"),
        ({"quantization_config": {"quant_method": "gptq"}}, None, r"already quantised \(gptq\)"),
        (None, lambda t: t.update({C_FC: t[C_FC].to(torch.int8)}), "already quantised.* I8"),
        (None, lambda t: t.update({C_FC: t[C_FC].to(torch.float8_e4m3fn)}), "already quantised"),
        (None, lambda t: t.__delitem__(C_FC), f"missing the weight {C_FC}"),
        ({"tie_word_embeddings": False}, None, "missing the weight lm_head.weight"),
        (None, lambda t: t.update({"score.weight": torch.ones(2)}), "score.weight.* unused"),
        ({"n_layer": 1}, None, "transformer.h.1.* unused"),
        ({"vocab_size": 300}, None, r"shape \[257, 48\].* \[300, 48\]"),
        (None, lambda t: t.update({C_FC: t[C_FC] * torch.nan}), f"{C_FC}.* NaN"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(tiny_gpt2, tmp_path, config, weights, cause):
    folder = tiny.variant(tiny_gpt2, tmp_path / "model", config, weights)
    with pytest.raises(TriptychError, match=cause):
        export(str(folder), tmp_path / "out", FP32)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model"]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "cannot read .*config.json"),
        ("model.safetensors", None, "no model.safetensors"),
        ("model.safetensors", b"version https://git-lfs", "cannot read the weights"),
        ("tokenizer.json", None, "no tokenizer"),
        ("tokenizer.json", b"{}", "cannot load the tokenizer"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tiny_gpt2, tmp_path, file, content, cause):
    folder = tiny.variant(tiny_gpt2, tmp_path / "model")
    (folder / file).write_bytes(content) if content else (folder / file).unlink()
    with pytest.raises(TriptychError, match=cause):
        export(str(folder), tmp_path / "out", FP32)


def test_options_and_files_that_do_not_touch_the_weights_are_ignored(tiny_gpt2, tmp_path):
    options = {"return_dict": False, "attn_implementation": "flash_attention_2"}
    folder = tiny.variant(tiny_gpt2, tmp_path / "model", options)
    tiny.edit_json(folder / "generation_config.json", max_new_tokens=-1, early_stopping="maybe")
    (folder / "trainer_state.json").write_bytes('{"note": "café"}'.encode("latin-1"))
    assert_faithful(folder, tmp_path / "out")


@pytest.mark.slow
def test_a_mistake_on_the_command_line_is_one_line(tmp_path):
    result = run_cli("export", tmp_path / "nothing", "--out", tmp_path / "out")
    assert (result.returncode, result.stderr) == (
        1,
        f"error: there is no folder {tmp_path}/nothing\n",
    )


@pytest.mark.slow
def test_fine_tunes_with_added_tokens_serve_as_transformers_does(tmp_path):
    real = open_checkpoint("openai-community/gpt2").folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(real)
    tokenizer.add_tokens(["<speaker>"])
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tuned = tiny.save_gpt2(tmp_path / "tuned", tokenizer)
    oracle, prompt = Oracle(tuned), "Hi<speaker>there[PAD]"
    text, ids = oracle.generate(prompt)

    # The older layout, with a token that the model was never resized for, and an end token that
    # only config.json names.
    old = tiny.variant(tuned, tmp_path / "old", {"eos_token_id": ids[3]})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (old / name).unlink()
    for name in ("vocab.json", "merges.txt"):
        (old / name).write_bytes((real / name).read_bytes())
    added = {"<speaker>": 50257, "[PAD]": 50258, "<late>": 50259}
    (old / "added_tokens.json").write_text(json.dumps(added))

    assert_faithful(tuned, tmp_path / "out")
    assert set(assert_faithful(old, tmp_path / "out").language.eos_ids) == {50256, ids[3]}
    with served(tmp_path / "out") as server:
        answer = server.client.generate("tuned", prompt, max_tokens=16, prompt_logprobs=True)
        stopped = server.client.generate("old", prompt, max_tokens=16)
        with pytest.raises(InvalidRequest, match="id 50259"):
            server.client.generate("old", "<late>")
    assert answer.prompt_token_ids == [17250, 50257, 8117, 50258]
    assert (answer.text, answer.token_ids) == (text, ids)
    assert (stopped.token_ids, stopped.finish_reason) == (ids[: ids.index(ids[3]) + 1], "stop")


def test_a_hub_checkpoint_keeps_its_chat_template(tiny_gpt2, tmp_path, monkeypatch):
    published = tiny.variant(tiny_gpt2, tmp_path / "published")
    (published / "chat_template.jinja").write_text("{{ messages }}\r\n.", "utf-8-sig")

    def download(source, revision, allow_patterns, ignore_patterns):
        names = [path.name for path in published.iterdir()]
        (folder := tmp_path / "commit").mkdir()
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            (folder / name).symlink_to(published / name)
        return str(folder)

    monkeypatch.setattr("triptych_export.checkpoint.snapshot_download", download)
    monkeypatch.setattr("triptych_export.checkpoint.hub_commit", lambda _: None)
    _, tokenizer = open_tokenizer(open_checkpoint("owner/model"))
    assert chat_format(tokenizer)["template"] == "{{ messages }}\n."
