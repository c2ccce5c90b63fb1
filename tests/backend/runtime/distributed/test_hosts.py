"""A pipeline across two hosts, which are network namespaces of the test's own making."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from support.serving import CLI, served, wait_until

ADDRESSES = "192.0.2.1", "192.0.2.2"


@pytest.fixture
def hosts():
    """A command prefix for each. They can reach each other, and nothing else."""
    names = [f"t{uuid.uuid4().hex[:10]}" for _ in ADDRESSES]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("making network namespaces needs iproute2 and root")
        for name, address in zip(names, ADDRESSES, strict=True):
            for words in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {words}")
        yield [["ip", "netns", "exec", name] for name in names]


@contextmanager
def running(command, **variables):
    with subprocess.Popen(list(map(str, command)), env=os.environ | variables) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.slow
def test_a_pipeline_across_two_hosts_gives_the_same_text(hosts, even_repository, tmp_path, capfd):
    def generate():
        assert (server.poll(), remote.poll()) == (None, None)
        command = [*hosts[0], *CLI, "generate", "--model=even", "--url=127.0.0.1:8001", "abc"]
        return subprocess.run(command, capture_output=True, timeout=120).stdout.decode()

    with served(even_repository) as alone:
        expected = alone.client.generate("even", "abc").text + "\n"
    copy = shutil.copytree(even_repository, tmp_path / "models")
    serve = [*CLI, "serve", even_repository, "--set=pipeline_parallel=2", "--set=remote_ranks=1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=9"]
    rank = ["-m", "triptych", "rank", copy, "even", f"--leader={ADDRESSES[0]}:29400"]
    with (
        running([*hosts[0], *serve], TRIPTYCH_RANK_HOST=ADDRESSES[0]) as server,
        running([*hosts[1], *torchrun, *rank]) as remote,
    ):
        assert wait_until(generate) == expected
        (worker,) = psutil.Process(remote.pid).children()
        worker.kill()
        wait_until(lambda: "Restarting" in capfd.readouterr().err, 30)
        assert wait_until(generate) == expected
