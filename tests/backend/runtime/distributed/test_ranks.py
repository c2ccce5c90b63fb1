"""A language model on several processes gives one process's answers."""

import numpy as np
import psutil
import pytest

from support import blip2, deepseek, parity, tiny
from support.oracle import error
from support.serving import is_ready, run_cli, served, serving, together, wait_until
from support.stepping import Bench
from triptych import InternalError, TriptychError
from triptych.launcher.guarding import Policy
from triptych.launcher.repositories import resolve
from triptych.launcher.supervisor import serve
from triptych.servers.ports import Ports
from triptych_backend.engine.sampling import Sampling
from triptych_contract.manifest import read_manifest
from triptych_export.export import ExportOptions, export

BOTH = {"tensor_parallel": 2, "pipeline_parallel": 2}


@pytest.mark.slow
def test_a_split_model_generates_searches_samples_and_shares_prefixes(even_repository):
    def answers(bench):
        rows = np.random.default_rng(0).normal(size=(8, tiny.WIDTH)).astype(np.float32)
        asked = [bench.generate([*range(40), n], 6, rows) for n in range(3)]
        asked += [bench.generate([256, 0], 6, num_beams=3), bench.generate([9] * 100, 6)]
        asked.append(bench.generate([1], 6, sampling=Sampling(1.0, 50, 0.9, 7, 1.2, 0.5)))
        bench.drain()
        return [one.ids for one in asked], bench.engine.scheduler.num_reused

    assert answers(Bench(even_repository, **BOTH)) == answers(Bench(even_repository))


@pytest.mark.long
@pytest.mark.parametrize(
    ("save", "precision"),
    [(blip2.save_opt, "fp32"), (deepseek.save_llama, "fp16"), (deepseek.save_ocr, "fp32")],
)
def test_other_families_pass_the_gate_when_split(tmp_path, save, precision):
    options = ExportOptions(precision=precision, settings=BOTH, random_weights=precision != "fp32")
    manifest = export(str(save(tmp_path / "split")), tmp_path / "models", options)
    assert (manifest.runtime, {one.passed for one in manifest.fidelity}) == ("torch", {True})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"settings": {"tensor_parallel": 2}}, "3 key and value heads; these would: 1, 3$"),
        ({"settings": {"pipeline_parallel": 3}}, "more than the model's 2 layers"),
        ({"settings": {"pipeline_parallel": 2}, "runtime": "onnxruntime"}, "need --runtime torch"),
        ({"settings": {"remote_ranks": 1}, "runtime": "torch"}, "remote_ranks is 1"),
    ],
)
def test_a_split_that_cannot_be_is_refused(tiny_gpt2, tmp_path, options, cause):
    with pytest.raises(TriptychError, match=cause):
        export(str(tiny_gpt2), tmp_path / "models", ExportOptions(**options))


def test_serve_refuses_to_split_an_onnx_export(words_repository):
    with pytest.raises(TriptychError, match="need --runtime torch"):
        resolve([str(words_repository)], BOTH)


def test_remote_ranks_cannot_be_reloaded(even_repository):
    with pytest.raises(TriptychError, match="cannot replace remote_ranks"):
        serve(
            [str(even_repository)],
            Ports.free(),
            BOTH | {"remote_ranks": 1},
            0,
            Policy(reloads=True),
        )


@pytest.mark.slow
def test_a_dead_rank_fails_its_requests_and_the_group_comes_back(tiny_gpt2, tmp_path):
    def ranks():
        below = psutil.Process(process.pid).children(recursive=True)
        return [one for one in below if "distributed.rank" in " ".join(one.cmdline())]

    done = run_cli("export", tiny_gpt2, "--out", tmp_path, "--tensor-parallel=3", "--skip-verify")
    assert read_manifest(tmp_path, "words").settings["tensor_parallel"] == 3, done.stderr
    with serving(tmp_path) as (process, ports, client):
        expected, first = client.generate("words", "abc"), ranks()
        listening = {
            c.laddr.ip.removeprefix("::ffff:")
            for one in (first[0].parent(), *first)
            for c in one.net_connections()
        }
        assert (len(first), listening) == (3, {"127.0.0.1"})
        stream = client.stream("words", "a", max_tokens=127, ignore_eos=True)
        next(stream)
        first[1].kill()
        with pytest.raises(InternalError, match="a rank of the language model has"):
            list(stream)
        wait_until(lambda: not is_ready(ports), 20)
        wait_until(lambda: is_ready(ports))
        assert client.generate("words", "abc") == expected
        (second := ranks())[0].kill()  # With no request to notice it.
        wait_until(lambda: not is_ready(ports), 20)
    assert not psutil.wait_procs(first + second, 10)[1]


@pytest.mark.slow
def test_instances_are_set_at_export_and_overridden_at_serve(tiny_bridge, tmp_path):
    counts = {"vision_instances": 2, "preprocess_instances": 3}
    export(str(tiny_bridge), tmp_path, ExportOptions(precision="fp32", settings=counts))
    with served(tmp_path, language_instances=2, preprocess_instances=1) as server:
        pictures = parity.PICTURES * 8
        found = together(lambda one: server.client.generate("eyes", image=one).text, pictures)
        vectors = together(lambda one: server.client.embed("eyes", image=one), pictures)
        page = server.get("/metrics", server.ports.metrics)
        assert server.settled("triptych_requests_total", "eyes") >= len(pictures)
    assert found == found[:3] * 8
    np.testing.assert_allclose(vectors, vectors[:3] * 8, atol=1e-5)
    for line, count in (
        ('steps_total{model="eyes"', 2),
        ('image_cache_bytes{model="eyes_vision_encoder"', 2),
        ('unfinished_requests{model="eyes_preprocess"', 1),
    ):
        assert page.count(line) == count
    assert not [one for one in page.splitlines() if "steps_total{" in one and one.endswith(" 0")]


@pytest.fixture(scope="module", params=["openai-community/gpt2", "starter"])
def real(request, tmp_path_factory):
    """The repository, a function that asks many things at once, and one process's answers."""
    repository, pictures = tmp_path_factory.mktemp("real") / "models", [None]
    export(request.param, repository, ExportOptions("real", "torch", "fp32", skip_verify=True))
    if request.param == "starter":
        pictures += parity.PICTURES[:1]

    def ask(server):
        def one(case):
            text, options = case[0], {"image": case[1]}
            tokens = server.client.generate("real", text, max_tokens=8, **options).token_ids
            return tokens, server.client.embed("real", text, **options)

        found = together(one, [(t, p) for t in parity.TEXTS[2 :: len(pictures)] for p in pictures])
        return *zip(*found, strict=True), server.metric("triptych_rank_weight_bytes", "real")

    with served(repository, max_batch_sequences=8) as server:
        return repository, ask, ask(server)


@pytest.mark.parametrize(
    ("across", "down"),
    [
        pytest.param(2, 1, marks=pytest.mark.long),
        pytest.param(1, 2, marks=pytest.mark.long),
        pytest.param(2, 2, marks=pytest.mark.long),
    ],
)
def test_real_models_give_one_processs_text_and_vectors(real, across, down):
    repository, ask, (tokens, vectors, whole) = real
    split = {"tensor_parallel": across, "pipeline_parallel": down}
    with served(repository, max_batch_sequences=8, **split) as server:
        our_tokens, our_vectors, held = ask(server)
    print(f"a rank holds {held / whole:.1%}")
    assert our_tokens == tokens
    assert max(map(error, our_vectors, vectors)) <= 1e-4
    assert held <= 0.6 * whole
