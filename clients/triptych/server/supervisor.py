"""Keeping a server up: Triton does not restart a stage that has died."""

import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from triptych.server.ports import Ports
from triptych.server.process import TritonServer
from triptych.server.repositories import resolve
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import read_manifest
from triptych_export.progress import say

_MAX_RESTARTS = 5
_WITHIN_S = 300


def serve(arguments: Sequence[str], ports: Ports, settings: Mapping[str, int]) -> NoReturn:
    """Runs until an exception, such as the one that a signal raises, takes Triton down."""
    ports.check_free()
    repositories = resolve(arguments, settings)
    names = ", ".join(
        f"{name} ({read_manifest(repository, name).runtime})"
        for repository, some in repositories.items()
        for name in some
    )
    if not ports.is_loopback:
        say(
            f"Warning: anyone who can reach {ports.host} can use these models. Triton has no login."
        )
    faults: list[float] = []
    while True:
        say("Starting Triton")
        with TritonServer(list(repositories), ports, settings) as server:
            say(
                f"Ready: {names} on HTTP {ports.url(ports.http)}, gRPC {ports.url(ports.grpc)}, "
                f"metrics {ports.url(ports.metrics)}"
            )
            while not (fault := server.fault()):
                time.sleep(0.25)
        faults = [at for at in faults if at > time.monotonic() - _WITHIN_S] + [time.monotonic()]
        if len(faults) > _MAX_RESTARTS:
            raise TriptychError(f"{fault}, after {_MAX_RESTARTS} restarts in {_WITHIN_S} s")
        say(f"Restarting, because {fault}")
