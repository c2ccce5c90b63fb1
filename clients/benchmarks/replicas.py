"""Replicas behind Traefik, with the configuration that `deploy/proxy` ships."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from benchmarks import figures
from benchmarks.peers.environments import NoPeer, programs_of
from benchmarks.systems import MOST_CLIENTS, over_grpc
from benchmarks.workloads import NEW_TOKENS, PROMPT_TOKENS
from triptych.client import Client
from triptych.launcher.repositories import cached_export
from triptych.servers.ports import Ports
from triptych_contract.errors import TriptychError

_KINDS = ("api", "http", "grpc", "metrics")


@dataclass(frozen=True)
class Running:
    """A replica or the proxy. `ports` is by kind."""

    process: "subprocess.Popen[bytes]"
    ports: dict[str, int]

    def address(self, kind: str) -> str:
        return f"{Ports.host}:{self.ports[kind]}"


@contextmanager
def replica(
    repository: Path, *flags: str, core: int | None = None, python: str = sys.executable
) -> Iterator[Running]:
    """`triptych serve` on free ports. `python` may be another install's."""
    ports = _free_ports()
    command = [python, "-P", "-m", "triptych", "serve", str(repository), *flags]
    command += [f"--{kind}-port={port}" for kind, port in ports.items()]
    if core is not None:
        command = ["taskset", "-c", str(core), *command]
    with _running(command, ports) as one:
        yield one


@contextmanager
def proxy(folder: Path, replicas: Sequence[Running]) -> Iterator[Running]:
    """Only the addresses differ from the compose file's."""
    lines = (folder / "traefik.env").read_text().splitlines()
    variables = dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))
    ports = _free_ports()
    for kind, port in ports.items():
        key = f"TRAEFIK_ENTRYPOINTS_{kind.upper()}_ADDRESS"
        if key in variables:
            variables[key] = f"{Ports.host}:{port}"
    variables["TRAEFIK_PROVIDERS_FILE_FILENAME"] = str(folder.resolve() / "routes.yaml")
    variables["REPLICAS"] = ",".join(
        "{}:{api}:{http}:{grpc}".format(Ports.host, **one.ports) for one in replicas
    )
    program = shutil.which("traefik") or str(programs_of("traefik") / "traefik")
    with _running([program], ports, variables) as one:
        yield one


def time_replicas(folder: Path, rounds: int) -> list[dict[str, Any]]:
    """GPT-2 over gRPC, with as many clients for each replica."""
    from benchmarks.run import NAME, SOURCE, fresh_prompts, prose_ids

    cores = sorted(os.sched_getaffinity(0))
    if not (folder / "routes.yaml").exists() or len(cores) < 2:
        raise NoPeer(f"it needs two cores, and the proxy's configuration in {folder}")
    repository = cached_export(SOURCE)
    draw = fresh_prompts(prose_ids())
    rates = defaultdict(list)
    with ExitStack() as stack:
        flag = "--set=prefix_cache_bytes=0"  # Both cases get the same prompts.
        both = [stack.enter_context(replica(repository, flag, core=core)) for core in cores[:2]]
        fronts = {count: stack.enter_context(proxy(folder, both[:count])) for count in (1, 2)}
        for turn in range(rounds + 1):
            prompts = draw(2 * MOST_CLIENTS, PROMPT_TOKENS)
            tokens = NEW_TOKENS if turn else 2
            for count, front in fronts.items():
                with Client(front.address("grpc"), 600) as client:
                    generate = over_grpc(client, NAME, stream=False)
                    found = generate([*prompts] * count, MOST_CLIENTS * count, tokens, 0.0)
                if turn:
                    rates["one replica" if count == 1 else "two replicas"].append(
                        figures.tokens_per_s(found, tokens)
                    )
    return figures.compared(rates, "two")


def _free_ports() -> dict[str, int]:
    with ExitStack() as stack:
        held = {kind: stack.enter_context(socket.create_server((Ports.host, 0))) for kind in _KINDS}
        return {kind: one.getsockname()[1] for kind, one in held.items()}


@contextmanager
def _running(
    command: Sequence[str], ports: dict[str, int], variables: dict[str, str] | None = None
) -> Iterator[Running]:
    with subprocess.Popen(command, env=variables) as process:
        try:
            one = Running(process, ports)
            deadline = time.monotonic() + 600
            while not _is_healthy(one):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise TriptychError(f"{' '.join(command)} did not start")
                time.sleep(0.2)
            yield one
        finally:
            process.terminate()


def _is_healthy(one: Running) -> bool:
    with suppress(httpx2.TransportError):
        return httpx2.get(f"http://{one.address('api')}/health", trust_env=False).is_success
    return False
