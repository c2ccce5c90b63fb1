"""The results of two exports are never mixed: in a request, in a call, or in a job's output."""

import json
import shutil

import httpx2
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from typer.testing import CliRunner

from support import tiny
from support.oracle import Oracle, unit
from support.serving import api_for, served
from triptych import Client, ExportChanged, Overloaded
from triptych.bulk.resuming import Output
from triptych.cli import app
from triptych_contract.manifest import read_manifest
from triptych_export.export import ExportOptions, export

RED = Image.new("RGB", (9, 9), "red")
WIDE = 2 * tiny.WIDTH
LOADED_EARLIER = """
class TritonPythonModel(TritonPythonModel):
    def initialize(self, args):
        super().initialize(args | {{"model_repository": {folder!r}}})
"""


def export_quickly(source, repository, name):
    return export(str(source), repository, ExportOptions(name, precision="fp32", skip_verify=True))


def not_yet_reloaded(repository, old, model):
    """Has one model run the files of the repository `old`, as it would until its turn came."""
    with (repository / model / "1/model.py").open("a") as file:
        file.write(LOADED_EARLIER.format(folder=str(old / model)))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tiny.save_gpt2(tmp_path_factory.mktemp("wide") / "wide", n_embd=WIDE)
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9}
    tiny.edit_json(folder / "generation_config.json", repetition_penalty=1.1, **sampling)
    return folder


@pytest.fixture(scope="module")
def before(words_repository):
    with served(words_repository) as server:
        yield server


@pytest.fixture(scope="module")
def after(tmp_path_factory, tiny_gpt2, wide, eyes_repository):
    """Here `words` is another model, and `halved` and `eyes` are in the middle of a reload."""
    folder = tmp_path_factory.mktemp("after")
    new = shutil.copytree(eyes_repository, folder / "new")
    tiny.edit_json(new / "eyes.manifest.json", export_id="retrained")
    for model in ("eyes_projection", "eyes_pooling"):
        not_yet_reloaded(new, eyes_repository, model)
    export_quickly(tiny_gpt2, folder / "old", "halved")
    export_quickly(wide, new, "halved")
    not_yet_reloaded(new, folder / "old", "halved_encode")
    export_quickly(wide, new, "words")
    with served(new, context_tokens=100) as server:
        server.manifest = read_manifest(new, "words")
        yield server


def run(server, *words):
    return CliRunner().invoke(app, [*map(str, words), "--url", server.url])


def test_clients_read_what_an_export_is(after):
    expected = {
        "source": "wide",
        "revision": after.manifest.source.revision,
        "precision": "fp32",
        "width": WIDE,
        "context_tokens": 100,
        "export_id": after.manifest.export_id,
        "ranks": False,
        "sampling_defaults": {
            "temperature": 0.6,
            "top_k": 20,
            "top_p": 0.9,
            "repetition_penalty": 1.1,
        },
    }
    with api_for(after.url) as url:
        card = httpx2.get(f"{url}/v1/models", trust_env=False).json()["data"][-1]
    printed = json.loads(run(after, "models", "--json").stdout.splitlines()[-1])

    assert None not in expected.values()
    for found in (card, printed, vars(after.client.model("words"))):
        assert {key: found[key] for key in expected} == expected
    assert f"export_id {after.manifest.export_id}" in run(after, "models").stdout


def test_stages_of_two_exports_never_meet_in_a_request(after):
    client = after.client
    for call in (
        lambda: client.embed("halved", ["one", "two"]),
        lambda: client.embed("eyes", "one"),
        lambda: client.embed("eyes", image=RED),
        lambda: client.generate("eyes", image=RED),
    ):
        with pytest.raises(Overloaded, match="is being reloaded"):
            call()
    assert client.generate("eyes", "no other stage", max_tokens=1).num_output_tokens == 1


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_only_the_export_that_a_request_names_answers_it(before, after, protocol):
    old_id, new_id = (server.client.model("words").export_id for server in (before, after))
    url = after.url if protocol == "grpc" else f"http://127.0.0.1:{after.ports.http}"
    with Client(url) as client:
        for call in (client.embed, client.generate):
            call("words", "a", export_id=new_id)
            with pytest.raises(ExportChanged, match=f"{old_id}.*{new_id}"):
                call("words", "a", export_id=old_id)


def test_a_list_that_goes_in_parts_is_answered_by_one_export(before, after):
    with Client(before.url, batch_size=1) as client:

        class Reloading(bytes):
            """The next text is read once the part before it has been answered."""

            def __bytes__(self):
                client._transport.close()
                client._transport = after.client._transport
                return b"two"

        with pytest.raises(ExportChanged):
            client.embed("words", ["one", Reloading()])
        del client._transport


def test_a_job_resumes_only_with_the_export_that_began_it(
    before, after, tiny_gpt2, tmp_path, monkeypatch
):
    texts, out = ["one", "two"], tmp_path / "v.npy"
    command = ["embed", "--model=words", *texts, "--out", out]
    add = Output.add

    def add_then_interrupt(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Output, "add", add_then_interrupt)
        run(before, *command)
    unfinished = {path: path.read_bytes() for path in tmp_path.iterdir()}

    assert "was begun with another export" in str(run(after, *command).exception)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == unfinished
    assert "Resuming" in run(before, *command).stderr
    oracle = Oracle(tiny_gpt2)
    assert_allclose(np.load(out), [unit(oracle.hidden(text)[-1]) for text in texts], atol=1e-5)


@pytest.mark.parametrize(
    "command",
    ["embed a", "generate a", "score --method=cosine a b"],
    ids=lambda one: one.split()[0],
)
@pytest.mark.slow
def test_a_job_stops_when_another_export_takes_over(before, after, tmp_path, monkeypatch, command):
    at_the_start = before.client.model("words")
    monkeypatch.setattr(Client, "model", lambda *_: at_the_start)
    stopped = run(after, *command.split(), "--model=words", "--out", tmp_path / "out.jsonl")
    assert "now has another export" in str(stopped.exception)
    assert not list(tmp_path.iterdir())
