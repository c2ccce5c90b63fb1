"""Keeping a server up: Triton does not restart a stage that has died."""

import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from triptych.api.running import running_api
from triptych.server.draining import Drain
from triptych.server.ports import API_PORT, Ports
from triptych.server.process import TritonServer
from triptych.server.repositories import resolve
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import read_manifest
from triptych_contract.settings import Settings
from triptych_export.progress import say

_MAX_RESTARTS = 5
_WITHIN_S = 300


def serve(
    arguments: Sequence[str],
    ports: Ports,
    settings: Mapping[str, int],
    api_port: int = API_PORT,
    api_key: str | None = None,
    reloads: bool = False,
    drain: Drain | None = None,
) -> NoReturn:
    """Runs until an exception, such as the one that a signal raises, takes Triton down.

    With an `api_port` of 0 there is no API.
    """
    with ExitStack() as stack:
        address, drain = "", drain or Drain()
        if api_port:
            listener = stack.enter_context(_api_listener(ports, api_port))
            stack.enter_context(running_api(listener, ports.url(ports.grpc), api_key, drain.begun))
            address = f", API http://{ports.url(listener.getsockname()[1])}"
        _supervise(arguments, ports, settings, address, reloads, drain)


def _api_listener(ports: Ports, port: int) -> socket.socket:
    """A port that is taken is an error, or the documented URL would send prompts to a stranger."""
    if port in (ports.http, ports.grpc, ports.metrics):
        raise TriptychError(f"{port} is also one of Triton's ports; choose another --api-port")
    return ports.listen("api", port)


def _supervise(
    arguments: Sequence[str],
    ports: Ports,
    settings: Mapping[str, int],
    api_address: str,
    reloads: bool,
    drain: Drain,
) -> NoReturn:
    ports.check_free()
    repositories = resolve(arguments, settings)
    _check_remote_ranks(repositories, settings, reloads)
    names = ", ".join(
        f"{name} ({read_manifest(repository, name).runtime})"
        for repository, some in repositories.items()
        for name in some
    )
    if not ports.is_loopback:
        say(
            f"Warning: anyone who can reach {ports.host} can use these models. Triton has no "
            "login, and --api-key does not guard its ports."
        )
    if reloads:
        say("Warning: with --allow-reload, whoever can reach Triton can make it run their code.")
    faults: list[float] = []
    while True:
        say("Starting Triton")
        with TritonServer(list(repositories), ports, settings, reloads, drain) as server:
            say(
                f"Ready: {names} on HTTP {ports.url(ports.http)}, gRPC {ports.url(ports.grpc)}, "
                f"metrics {ports.url(ports.metrics)}{api_address}"
            )
            while not (fault := server.fault()):
                time.sleep(0.25)
        faults = [at for at in faults if at > time.monotonic() - _WITHIN_S] + [time.monotonic()]
        if len(faults) > _MAX_RESTARTS:
            raise TriptychError(f"{fault}, after {_MAX_RESTARTS} restarts in {_WITHIN_S} s")
        say(f"Restarting, because {fault}")


def _check_remote_ranks(
    repositories: Mapping[Path, list[str]], settings: Mapping[str, int], reloads: bool
) -> None:
    every = [
        Settings().changed({**read_manifest(repository, name).settings, **settings})
        for repository, names in repositories.items()
        for name in names
    ]
    ports = [one.rank_port for one in every if one.remote_ranks]
    if ports and reloads:
        raise TriptychError(
            "--allow-reload cannot replace remote_ranks; restart the server instead"
        )
    if len(set(ports)) < len(ports):
        raise TriptychError("exports with remote_ranks each need a rank_port, stored at export")
