"""`triptych serve` as a process, and the commands that call it."""

import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from support import tiny
from support.serving import CLI, Served, is_ready, port_flags, run_cli, together, wait_until
from triptych import Client, InternalError, InvalidRequest, TriptychError
from triptych.server.binary import triton_command
from triptych.server.ports import Ports
from triptych_export.export import ExportOptions, export


@contextmanager
def serving(*arguments, prefix=(), **environment):
    ports = Ports.free()
    command = [*prefix, *CLI, "serve", *map(str, arguments), *port_flags(ports)]
    with subprocess.Popen(command, env={**os.environ, **environment}) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_ready(ports))
            assert process.poll() is None
            with Client(ports.url(ports.grpc), 120) as client:
                yield process, ports, client
        finally:
            process.terminate()


def with_shared_memory(size):
    """A command prefix that gives one process tree a /dev/shm of its own."""
    mount = f'mount -t tmpfs -o size={size} shm /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("this machine does not allow a private mount of /dev/shm")
    return prefix


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def shared_regions():
    return set(Path("/dev/shm").glob("triptych_*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_takes_triton_down_and_leaves_nothing(words_repository, number):
    before = shared_regions()
    with serving(words_repository) as (process, ports, client):
        family = psutil.Process(process.pid).children(recursive=True)
        listening = [c.laddr for c in family[0].net_connections() if c.status == "LISTEN"]
        assert {address.port for address in listening} == {ports.http, ports.grpc, ports.metrics}
        assert all(address.ip.endswith("127.0.0.1") for address in listening)
        assert client.generate("words", "a", max_tokens=1).num_output_tokens == 1
        process.send_signal(number)
        assert process.wait(60) == (-number if number == signal.SIGKILL else 0)
    wait_until(lambda: not any(map(alive, family)))
    assert shared_regions() == before


def test_a_source_is_exported_once_and_a_dead_stage_is_restarted(tiny_gpt2, tmp_path):
    with serving(tiny_gpt2, TRIPTYCH_CACHE=str(tmp_path)) as (process, ports, client):
        expected = client.embed("words", "a")
        (manifest,) = tmp_path.glob("*/words.manifest.json")
        written = manifest.stat().st_mtime_ns
        (triton,) = psutil.Process(process.pid).children()
        triton.children()[0].kill()
        wait_until(lambda: not alive(triton))
        wait_until(lambda: is_ready(ports))
        with Client(ports.url(ports.grpc)) as fresh:
            np.testing.assert_allclose(fresh.embed("words", "a"), expected, atol=1e-6)
    with serving(tiny_gpt2, TRIPTYCH_CACHE=str(tmp_path)):
        assert manifest.stat().st_mtime_ns == written


def test_a_moved_repository_serves_offline_without_torch(eyes_repository, tmp_path, small):
    moved = shutil.copytree(eyes_repository, tmp_path / "it's (moved); $HOME")
    picture = Image.new("RGB", (9, 9), "red")
    with serving(moved, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "no")) as (process, _, client):
        assert client.generate("eyes", image=picture) == small.client.generate(
            "eyes", image=picture
        )
        parent = psutil.Process(process.pid)
        for one in [parent, *parent.children(recursive=True)]:
            assert not any("libtorch" in mapped.path for mapped in one.memory_maps())


def test_mistakes_at_serve_get_one_line(words_repository, tmp_path):
    broken = shutil.copytree(words_repository, tmp_path / "broken")
    (broken / "words/1/language_model.onnx.data").unlink()
    cluttered = shutil.copytree(words_repository, tmp_path / "cluttered")
    (cluttered / "notes").mkdir()
    flags = port_flags(Ports.free())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            ([words_repository, f"--grpc-port={taken.getsockname()[1]}"], "another --grpc-port"),
            ([words_repository, "--set", "cache_token=1"], "did you mean cache_tokens"),
            ([words_repository, broken], "two exports are named words"),
            ([cluttered], "notes is not a model"),
            ([broken], "language_model.onnx; export the model again"),
        ):
            result = run_cli("serve", *flags, *arguments)
            assert result.returncode == 1
            assert cause in result.stderr.splitlines()[-1]
            assert "Traceback" not in result.stderr


def test_a_stage_that_dies_as_it_starts_is_an_error_not_a_hang(words_repository, tmp_path):
    crashing = shutil.copytree(words_repository, tmp_path / "crashing")
    (crashing / "words_pooling/1/model.py").write_text("import os; os._exit(1)")
    result = run_cli("serve", crashing, *port_flags(Ports.free()))
    assert result.returncode == 1
    assert "error: tritonserver did not start" in result.stderr


def test_requests_between_stages_finish_after_sigterm(eyes_repository):
    pictures = [Image.new("RGB", (9, 9), (red, 0, 0)) for red in range(250)]
    with serving(eyes_repository) as (process, ports, client), ThreadPoolExecutor(1) as pool:
        answer = pool.submit(client.embed, "eyes", image=pictures)
        wait_until(lambda: Served(ports, client).metric("nv_inference_count", "eyes_projection"))
        process.terminate()
        assert len(answer.result()) == 250
        assert process.wait(60) == 0


def test_the_machines_own_tritonserver_is_preferred(tmp_path, monkeypatch):
    bundled, _ = triton_command(tmp_path)
    (tmp_path / "tritonserver").symlink_to(bundled[0])
    monkeypatch.setenv("PATH", str(tmp_path))
    assert triton_command(tmp_path)[0] == [str(tmp_path / "tritonserver")]


def test_generate_and_embed_commands(small, tmp_path):
    url = ("--url", small.ports.url(small.ports.grpc))
    Image.new("RGB", (9, 9), "red").save(tmp_path / "red.png")
    (tmp_path / "lines.txt").write_bytes("één\r\n\r\ntwo\r\n".encode("utf-16"))
    caption = small.client.generate("eyes", image=tmp_path / "red.png", max_tokens=1).text

    printed = run_cli(
        "generate", "--model=eyes", *url, "--image", tmp_path / "red.png", "--max-tokens=1"
    )
    as_json = run_cli("generate", "--model=words", *url, "--json", "--max-tokens=5", "hello")
    vectors = run_cli("embed", "--model=words", *url, "--json", "--input", tmp_path / "lines.txt")
    refused = run_cli("embed", "--model=nobody", *url, "text")

    assert printed.stdout == caption + "\n"
    expected = small.client.generate("words", "hello", max_tokens=5)
    assert json.loads(as_json.stdout)["token_ids"] == expected.token_ids
    rows = [json.loads(line)["embedding"] for line in vectors.stdout.splitlines()]
    np.testing.assert_allclose(rows, small.client.embed("words", ["één", "two"]), atol=1e-6)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "nobody" in refused.stderr


def test_the_client_says_when_no_server_is_there():
    ports = Ports.free()
    with Client(ports.url(ports.grpc)) as client, pytest.raises(TriptychError, match="no server"):
        client.generate("words", "a")
    with pytest.raises(TriptychError, match="closed"):
        client.embed("words", "a")


def test_an_unknown_model_is_the_callers_mistake(small):
    with pytest.raises(InvalidRequest, match="nobody"):
        small.client.generate("nobody", "a")
    with pytest.raises(InvalidRequest, match="does not generate"):
        small.client.generate("words_encode", "a")


def test_a_file_that_ends_in_zero_bytes_arrives_whole(small, small_oracle, tmp_path):
    picture = Image.new("RGB", (32, 32), "white")
    picture.paste("black", (0, 0, 32, 8))  # A BMP stores its top rows last.
    picture.save(tmp_path / "zeros.bmp")
    assert (tmp_path / "zeros.bmp").read_bytes().endswith(bytes(700))
    rows = small.client.encode("eyes", image=tmp_path / "zeros.bmp", task="image_embeds").output
    np.testing.assert_allclose(rows, small_oracle.image_rows(picture), atol=1e-4)
    from_file = small.client.generate("eyes", image=tmp_path / "zeros.bmp")
    assert from_file == small.client.generate("eyes", image=picture)
    with (tmp_path / "zeros.bmp").open("rb") as file:
        assert from_file == small.client.generate("eyes", image=file)


@pytest.mark.parametrize(("size", "must_succeed"), [("2g", True), ("64m", False)])
def test_the_largest_images_succeed_or_name_the_remedy(
    eyes_repository, tmp_path, size, must_succeed
):
    """2g is the documented size, and 64m Docker's default."""
    private = with_shared_memory(size)
    Image.new("RGB", (4700, 4700), "red").save(tmp_path / "large.bmp")
    large = (tmp_path / "large.bmp").read_bytes()
    assert 63 * 2**20 < len(large) <= 64 * 2**20

    with serving(eyes_repository, prefix=private) as (_, _, client):

        def ask(index):
            try:
                return (client.generate if index % 2 else client.embed)("eyes", image=large)
            except InternalError as error:
                return error

        failures = [one for one in together(ask, range(16)) if isinstance(one, InternalError)]
        assert not (must_succeed and failures)
        assert all("shm-size" in str(failure) for failure in failures)
        assert client.generate("eyes", image=Image.new("RGB", (9, 9)), max_tokens=1).token_ids


def test_a_response_too_large_for_shared_memory_is_an_error_not_a_hang(tmp_path):
    wide = tiny.save_gpt2(tmp_path / "wide", n_embd=768, n_layer=1)
    export(str(wide), tmp_path / "out", ExportOptions(precision="fp32", skip_verify=True))
    with serving(tmp_path / "out", prefix=with_shared_memory("24m")) as (_, _, client):
        with pytest.raises(InternalError, match="shm-size"):
            client.encode("wide", ["a" * 120] * 70, task="token_embed")
        assert client.embed("wide", ["a" * 120] * 8).shape == (8, 768)
    with serving(tmp_path / "out", prefix=with_shared_memory("24m")) as (_, _, client):
        # A refused request leaves the door's pool so large that the next stage's cannot grow.
        with pytest.raises(InvalidRequest):
            client.embed("wide", image=bytes(19 * 2**20))
        with pytest.raises(InternalError, match="shm-size"):
            client.embed("wide", ["a" * 120] * 8)
        assert client.embed("wide", "a").shape == (1, 768)
