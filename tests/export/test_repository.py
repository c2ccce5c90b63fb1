"""An exported repository is stored data."""

import itertools
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from support import tiny
from support.serving import CLI, served
from triptych import TriptychError
from triptych.launcher.repositories import resolve
from triptych_contract.manifest import exports_in, read_manifest
from triptych_contract.render import render
from triptych_export import staging
from triptych_export.export import ExportOptions, export
from triptych_export.verify import verify

QUICK = ExportOptions("words", precision="fp32", skip_verify=True)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def repository(words_repository, tmp_path):
    return shutil.copytree(words_repository, tmp_path / "models")


def test_the_checked_in_configs_are_what_starter_renders(root, real_repository):
    folder = root / "model_repository"
    paths = [
        *folder.glob("*/config.pbtxt"),
        *folder.glob("*/1/model.py"),
        *folder.glob("*/1/.keep"),
    ]
    found = {str(path.relative_to(folder)): path.read_text() for path in paths}
    assert found == render(
        replace(read_manifest(real_repository, "starter-fp32"), name="starter")
    ), "run `make export`"


def test_no_file_holds_an_absolute_path(eyes_repository, tmp_path_factory):
    base = f'"{tmp_path_factory.getbasetemp()}'.encode()
    assert not [name for name, data in contents(eyes_repository).items() if base in data]
    assert not Path(read_manifest(eyes_repository, "eyes").source.location).is_absolute()


def test_the_manifest_records_the_source_and_its_revision(real_repository):
    source = read_manifest(real_repository, "gpt2").source
    assert (source.kind, source.location, len(source.revision)) == (
        "hub",
        "openai-community/gpt2",
        40,
    )


def test_exports_share_a_repository_and_replace_only_their_own(repository, tiny_bridge, tiny_gpt2):
    before = contents(repository)
    export(str(tiny_bridge), repository, ExportOptions("other", precision="fp32", skip_verify=True))
    assert (repository / "other_vision_encoder").is_dir()
    export(str(tiny_gpt2), repository, ExportOptions("other", precision="fp32", skip_verify=True))

    assert exports_in(repository) == ["other", "words"]
    assert not (repository / "other_vision_encoder").exists()
    assert contents(repository).items() >= before.items()
    assert list(repository.parent.iterdir()) == [repository]


@pytest.mark.parametrize("name", ["words_encode", "mine"])
def test_a_folder_that_is_not_the_exports_own_is_never_overwritten(repository, tiny_gpt2, name):
    (repository / "mine").mkdir()
    (repository / "mine" / "notes.txt").write_text("keep")
    before = contents(repository)
    with pytest.raises(TriptychError, match="is not part of the export"):
        export(str(tiny_gpt2), repository, ExportOptions(name))
    assert contents(repository) == before


def test_a_failed_export_leaves_the_old_repository_whole(repository, tiny_gpt2, tmp_path):
    last = "transformer.ln_f.bias"
    bad = tiny.variant(tiny_gpt2, tmp_path / "bad", weights=lambda t: t.update({last: t[last] / 0}))
    before = contents(repository)
    with pytest.raises(TriptychError, match="NaN or infinity"):
        export(str(bad), repository, QUICK)
    assert contents(repository) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad", "models"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_export_leaves_the_old_repository_whole(repository, tiny_gpt2, number):
    before = contents(repository)
    command = [*CLI, "export", "distilbert/distilgpt2", "--name=words", "--out", repository]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Writing") for line in process.stderr)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode != 0
    assert contents(repository) == before
    export(str(tiny_gpt2), repository, QUICK)
    assert list(repository.parent.iterdir()) == [repository]


def test_a_crash_at_any_rename_leaves_the_old_export_or_the_new(
    eyes_repository, tmp_path, monkeypatch
):
    old, new = contents(eyes_repository), {"eyes/config.pbtxt": b"new", "eyes.manifest.json": b"{}"}
    rename, outcomes = Path.rename, []
    for crash_at in itertools.count():
        repository = shutil.copytree(eyes_repository, tmp_path / str(crash_at))
        calls = itertools.count()

        def rename_until_the_crash(path, target, calls=calls, crash_at=crash_at):
            if next(calls) >= crash_at:
                raise SystemExit
            return rename(path, target)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(Path, "rename", rename_until_the_crash)
                with staging.staged(repository, "eyes", ["eyes"]) as folder:
                    (folder / "eyes").mkdir()
                    for name, data in new.items():
                        (folder / name).write_bytes(data)
            break
        except SystemExit:
            staging.finish_interrupted_export(repository)
            outcomes.append([old, new].index(contents(repository)))
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


def test_a_later_format_is_refused_with_the_remedy(repository):
    tiny.edit_json(repository / "words.manifest.json", format_version=99)
    with pytest.raises(TriptychError, match=r"format version 99.*upgrade"):
        read_manifest(repository, "words")


@pytest.mark.slow
def test_the_stored_pooling_is_the_default(tiny_gpt2, tmp_path):
    export(str(tiny_gpt2), tmp_path, ExportOptions(pooling="mean", skip_verify=True))
    with served(tmp_path) as server:
        vectors = [
            server.client.embed("words", "some text", pooling=p) for p in (None, "mean", "last")
        ]
    assert (vectors[0] == vectors[1]).all()
    assert not np.allclose(vectors[0], vectors[2])


def optimise_move_and_verify(source, tmp_path):
    export(str(source), tmp_path / "out", QUICK)
    graph = tmp_path / "out/words/1/language_model.onnx"
    size = graph.with_suffix(".onnx.data").stat().st_size
    assert graph.stat().st_size < size / 10
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    (manifest,) = verify(moved)  # Loading a graph runs every optimisation.
    assert all(one.passed for one in manifest.fidelity)
    return size


def test_weights_are_always_external_and_survive_a_move(tiny_gpt2, tmp_path):
    assert optimise_move_and_verify(tiny_gpt2, tmp_path) > 0


@pytest.mark.long
def test_a_graph_past_protobufs_2_gb_limit(tmp_path):
    sizes = {"n_embd": 2048, "n_head": 16, "n_layer": 11}
    source = tiny.save_gpt2(tmp_path / "large", spread=0.02, **sizes)
    assert optimise_move_and_verify(source, tmp_path) > 2**31


def test_a_default_name_replaces_only_an_export_from_the_same_source(tiny_gpt2, tmp_path):
    first, second = (tiny.variant(tiny_gpt2, tmp_path / run / "checkpoint-500") for run in "ab")
    options, out = ExportOptions(precision="fp32", skip_verify=True), tmp_path / "models"
    for _ in range(2):
        kept = export(str(first), out, options)
    with pytest.raises(TriptychError, match=f"from {first}; pass another --name"):
        export(str(second), out, options)
    assert read_manifest(out, "checkpoint-500") == kept
    named = ExportOptions("checkpoint-500", precision="fp32", skip_verify=True)
    assert export(str(second), out, named).source.location == "../b/checkpoint-500"


@pytest.mark.parametrize("model", ["eyes", "eyes_vision_encoder", "eyes_text_pipeline"])
def test_an_export_that_has_lost_a_model_is_refused_by_name(eyes_repository, tmp_path, model):
    copy = shutil.copytree(eyes_repository, tmp_path / "models")
    shutil.rmtree(copy / model)
    with pytest.raises(
        TriptychError, match=f"{model}/config.pbtxt is missing, and the export eyes"
    ):
        resolve([str(copy)])
