"""The cache holds the export of a source as it is now, by this exporter."""

import os
import shutil

import pytest
from huggingface_hub import constants

from support import tiny
from triptych.launcher import repositories
from triptych.launcher.repositories import cached_export, resolve
from triptych_contract.manifest import read_manifest
from triptych_export import cache, revisions
from triptych_export.export import ExportOptions, export
from triptych_export.reusing import export_through_cache

QUICK = ExportOptions(precision="fp32", skip_verify=True)
MODEL = "someone/words"


@pytest.fixture(autouse=True)
def exported(tmp_path, monkeypatch):
    """The sources that `serve` has exported: in this process, and without the gate."""
    sources = []

    def run_export(source, repository, flags):
        sources.append(source)
        export(source, repository, QUICK)

    monkeypatch.setenv("TRIPTYCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(repositories, "run_export", run_export)
    return sources


@pytest.fixture
def download(tiny_gpt2, tmp_path, monkeypatch):
    """Puts a commit of MODEL in the hub's cache. The hub itself is out of reach."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def download(commit):
        folder = tmp_path / "hub/models--someone--words"
        shutil.copytree(tiny_gpt2, folder / "snapshots" / commit)
        (folder / "refs").mkdir(exist_ok=True)
        (folder / "refs/main").write_text(commit)

    return download


def served_revision(source):
    return read_manifest(cached_export(source), "words").source.revision


def test_a_hub_id_follows_its_commit_and_serves_offline(download, exported, tmp_path):
    download("a" * 40)
    assert [served_revision(MODEL), served_revision(MODEL)] == ["a" * 40] * 2
    download("b" * 40)
    assert served_revision(MODEL) == "b" * 40
    shutil.rmtree(tmp_path / "hub")
    assert served_revision(MODEL) == "b" * 40
    assert len(exported) == 2


def test_a_change_to_the_exporters_code_exports_again(download, exported, tmp_path, monkeypatch):
    download("a" * 40)
    (code := tmp_path / "models").mkdir()
    monkeypatch.setattr(revisions.triptych_models, "__path__", [str(code)])
    monkeypatch.setattr(cache, "exporter_revision", revisions.exporter_revision.__wrapped__)
    for text in ("faulty", "faulty", "fixed!"):
        (code / "network.py").write_text(text)
        cached_export(MODEL)
    assert len(exported) == 2


def test_a_folder_follows_its_weights_and_not_their_dates(tiny_gpt2, exported, tmp_path):
    folder = shutil.copytree(tiny_gpt2, tmp_path / "words")
    weights = folder / "model.safetensors"
    os.utime(weights, (0, 0))
    first = served_revision(str(folder))
    weights.touch()
    assert served_revision(str(folder)) == first
    tiny.save_gpt2(folder, spread=0.2)
    os.utime(weights, (0, 0))
    assert served_revision(str(folder)) != first
    assert len(exported) == 2


def test_a_cached_export_links_an_unchanged_model_and_exports_a_changed_one(tiny_gpt2, tmp_path):
    folder = shutil.copytree(tiny_gpt2, tmp_path / "words")
    outs = [tmp_path / "volume/deeper" / name for name in "abc"]
    manifests = [export_through_cache(str(folder), out, QUICK) for out in outs[:2]]
    tiny.save_gpt2(folder, spread=0.2)
    manifests.append(export_through_cache(str(folder), outs[2], QUICK))
    graphs = [out / "words/1/language_model.onnx.data" for out in outs]

    assert [one.samefile(graphs[0]) for one in graphs] == [True, True, False]
    assert [one.export_id == manifests[0].export_id for one in manifests] == [True, True, False]
    assert resolve([str(outs[1])]) == {outs[1]: ["words"]}
    assert (outs[1] / read_manifest(outs[1], "words").source.location).samefile(folder)


@pytest.mark.long
def test_the_commit_that_is_looked_up_is_the_one_that_export_records(real_repository):
    recorded = read_manifest(real_repository, "gpt2").source
    assert cache.source_revision(recorded.location) == recorded.revision
