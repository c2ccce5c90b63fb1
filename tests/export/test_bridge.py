import dataclasses
import json
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from support import tiny
from support.oracle import Oracle
from support.serving import run_cli
from triptych import TriptychError
from triptych_export import STARTER_FOLDER
from triptych_export.bridge import features, train
from triptych_export.bridge.dataset import read_dataset
from triptych_export.bridge.stored import open_bridge

CAPTIONS = ['a "red", één; thing', "plain"]


@pytest.mark.slow
def test_the_command_trains_a_bridge_whose_score_is_what_transformers_gets(
    colour_photos, tiny_training, tmp_path
):
    frozen = ["--vision", tiny_training.vision, "--language-model", tiny_training.language_model]
    result = run_cli("bridge", "--data", colour_photos, "--out", tmp_path, *frozen, "--epochs=40")
    score = json.loads((tmp_path / "bridge.json").read_text())["held_out"]
    oracle, (_, held_out) = Oracle(tmp_path), read_dataset(colour_photos)
    losses = []
    for example in held_out:
        table = oracle.logprobs(example.caption, Image.open(example.image))
        losses += [-table[-2, oracle.tokenizer.encode(example.caption)[0]], -table[-1, 256]]

    assert f"of {score['examples']} captions exact" in result.stdout
    assert "epoch 40 of 40" in result.stderr
    assert score["loss"] == pytest.approx(sum(losses) / len(losses), abs=0.03)
    assert score["loss"] < float(result.stderr.split("loss ")[1].split()[0]) - 1
    assert {path.name for path in tmp_path.iterdir()} == {"bridge.json", "bridge.safetensors"}


@pytest.mark.parametrize(
    ("owner", "step", "stop_after"),
    [
        (features, "to_pixel_values", 20),
        (train.CaptionPicker, "forward", 3),
        (train, "teacher_forced", 7),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_weights(
    colour_photos, tiny_training, tiny_bridge, tmp_path, monkeypatch, owner, step, stop_after
):
    real_step, calls = getattr(owner, step), []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == stop_after + 1:
            raise KeyboardInterrupt
        return real_step(*arguments)

    monkeypatch.setattr(owner, step, counted)
    with pytest.raises(KeyboardInterrupt):
        train.train_bridge(colour_photos, tmp_path / "resumed", tiny_training)
    train.train_bridge(colour_photos, tmp_path / "resumed", tiny_training)
    on_resuming = len(calls) - stop_after - 1
    train.train_bridge(colour_photos, tmp_path / "fresh", tiny_training)

    assert on_resuming < len(calls) - on_resuming - stop_after - 1
    weights = (tmp_path / "resumed/bridge.safetensors").read_bytes()
    assert weights == (tiny_bridge / "bridge.safetensors").read_bytes()


def test_a_finished_bridge_is_not_overwritten(colour_photos, tiny_training, tiny_bridge):
    with pytest.raises(TriptychError, match="already holds"):
        train.train_bridge(colour_photos, tiny_bridge, dataclasses.replace(tiny_training, epochs=1))


def test_a_bridge_finds_checkpoints_that_moved_with_it(tiny_bridge, tmp_path):
    moved = shutil.copytree(tiny_bridge.parent, tmp_path / "moved")
    tiny.edit_json(
        moved / "eyes/bridge.json", vision={"source": f"{tmp_path}/gone/vit", "revision": None}
    )
    assert open_bridge(moved / "eyes").tower.checkpoint.folder == moved / "vit"


@pytest.mark.parametrize(("role", "name"), [("vision", "vit"), ("language_model", "words")])
def test_a_bridge_refuses_a_checkpoint_that_was_since_retrained(tiny_bridge, tmp_path, role, name):
    bridge = shutil.copytree(tiny_bridge, tmp_path / "eyes")
    copy = shutil.copytree(tiny_bridge.with_name(name), tmp_path / name)
    recorded = json.loads((bridge / "bridge.json").read_text())[role]
    tiny.edit_json(bridge / "bridge.json", **{role: recorded | {"source": str(copy)}})
    (copy / "eval_results.json").write_text("{}")
    open_bridge(bridge)

    weights = load_file(copy / "model.safetensors")
    save_file({key: 2 * value for key, value in weights.items()}, copy / "model.safetensors")
    with pytest.raises(TriptychError, match=f"the weights in {copy} have changed"):
        open_bridge(bridge)


def json_lines(key="text"):
    rows = ({"file_name": f"{index}.png", key: text} for index, text in enumerate(CAPTIONS))
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


def folder_with(tmp_path, name, content):
    for index in range(2):
        Image.new("RGB", (4, 4)).save(tmp_path / f"{index}.png")
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.jsonl", json_lines()),
        ("metadata.jsonl", json_lines("caption").replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("metadata.jsonl", json_lines().encode("utf-16")),
        ("metadata.jsonl", json_lines().encode("latin-1")),
        ("metadata.jsonl", json_lines("Text").encode("utf-32")),
        (
            "metadata.csv",
            'file_name,text\r\n0.png, "a ""red"", één; thing"\r\n1.png,plain'.encode("cp1252"),
        ),
        ("metadata.csv", 'file_name,text\n0.png,"a ""red"", één; thing"\n1.png,plain\n'),
        (
            "metadata.csv",
            'Photos;\r\nText ;File_Name\r\n"a ""red"", één; thing";0.png\r\n;\r\nplain;1.png',
        ),
    ],
)
def test_metadata_gives_the_same_examples_however_it_was_saved(tmp_path, name, content):
    training, held_out = read_dataset(folder_with(tmp_path, name, content))
    assert (len(training), len(held_out)) == (1, 1)
    found = {example.image.name: example.caption for example in training + held_out}
    assert found == {"0.png": CAPTIONS[0], "1.png": CAPTIONS[1]}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("notes.txt", "", "no metadata.jsonl"),
        ("metadata.jsonl", "\n", "lists no pictures"),
        ("metadata.jsonl", json_lines() + "\n{oops", "line 3: not JSON"),
        ("metadata.jsonl", json_lines("label"), "line 1: there is no caption"),
        ("metadata.jsonl", json_lines().replace("1.png", "9.png"), "line 2: there is no picture"),
        (
            "metadata.jsonl",
            json_lines().encode().replace(b"plain", b"\x81"),
            "2: this is not in the file's encoding",
        ),
        ("metadata.csv", "file_name,text\n0.png,red, and round", "line 2: the row has 3 cells"),
    ],
)
def test_bad_metadata_is_refused_with_its_line(tmp_path, name, content, cause):
    with pytest.raises(TriptychError, match=cause):
        read_dataset(folder_with(tmp_path, name, content))


def test_empty_rows_of_the_metadata_are_counted(tmp_path, capsys):
    read_dataset(folder_with(tmp_path, "metadata.csv", "file_name,text\n0.png,a\n,\n\n1.png,b"))
    assert "skipped 2 as empty: line 3, line 4" in capsys.readouterr().err


def test_an_unreadable_picture_is_found_before_training(tiny_training, tmp_path):
    folder = folder_with(tmp_path, "metadata.jsonl", json_lines())
    (folder / "1.png").write_bytes(b"\0")
    with pytest.raises(TriptychError, match=r"1\.png is not a readable image"):
        train.train_bridge(folder, tmp_path / "out", tiny_training)


def test_the_package_ships_the_bridge_alone_with_its_card():
    sizes = {path.name: path.stat().st_size for path in STARTER_FOLDER.iterdir()}
    assert set(sizes) == {"README.md", "bridge.json", "bridge.safetensors"}
    assert sum(sizes.values()) <= 15_000_000
