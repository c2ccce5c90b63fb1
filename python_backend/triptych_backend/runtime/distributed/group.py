"""Starting the ranks, calling on all of them, and noticing when one has gone."""

import hashlib
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from typing import Any

from torch import distributed

from triptych_backend.runtime.distributed.link import Link, RankStep
from triptych_backend.runtime.protocol import DeviceLost, Export, RunnerInfo
from triptych_backend.runtime.sampling import StepOutput
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import Manifest

# The address at which ranks on other hosts reach this one.
HOST_VARIABLE = "TRIPTYCH_RANK_HOST"
JOIN_S = 1800
_BEAT_S = 0.5
_log = logging.getLogger(__name__)


def fingerprint(manifest: Manifest) -> str:
    return hashlib.sha256(repr(manifest).encode()).hexdigest()


class Group:
    """The first ranks are this process's children. The last `remote_ranks` join by torchrun."""

    def __init__(self, export: Export) -> None:
        manifest, settings = export.manifest, export.settings
        self._ranks = range(settings.parallel.ranks)
        num_local = settings.parallel.ranks - settings.parallel.remote_ranks
        host, port = "127.0.0.1", 0
        if settings.parallel.remote_ranks:
            host, port = os.environ.get(HOST_VARIABLE, host), settings.parallel.rank_port
        self._store = _listening_store(host, port)
        self._store.set("settings", json.dumps(settings.by_key()))
        self._store.set("export", fingerprint(manifest))
        # Inside Triton, `sys.executable` may be the backend's stub.
        command = [f"{sys.prefix}/bin/python3", "-P", "-m", f"{__package__}.rank"]
        command += [str(export.repository), manifest.name, f"{host}:{self._store.port}"]
        self._children = [
            subprocess.Popen([*command, str(rank)], stdin=subprocess.DEVNULL)
            for rank in range(num_local)
        ]
        self._lock = threading.Lock()
        self._closed = threading.Event()
        try:
            self._wait_for_all()
            self._link = Link(
                self._store,
                settings.parallel.ranks,
                settings.parallel.ranks,
                host,
                settings.parallel.rank_timeout_s,
            )
            self.infos: list[RunnerInfo] = [self._link.receive(rank) for rank in self._ranks]
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    def run(self, step: RankStep) -> StepOutput:
        """Every rank runs the step, and the last one answers."""
        with self._lock:
            output: StepOutput = self._call(step)
        return output

    def close(self) -> None:
        self._closed.set()
        for child in self._children:
            child.kill()
            child.wait()

    def _call(self, step: RankStep | None) -> Any:
        if self._closed.is_set():
            raise DeviceLost("a rank of the language model has gone, and the group is restarting")
        try:
            for rank in self._ranks:
                self._link.send(rank, step)
            # Remote ones first: `_watch` cannot see them die, and NCCL may leave the rest waiting.
            last, *_ = map(self._link.receive, reversed(self._ranks))
            return last
        except RuntimeError as error:
            self.close()
            raise DeviceLost(f"a rank of the language model has gone: {error}") from error

    def _watch(self) -> None:
        """An empty call tells ranks that the stage lives, and the stage that they do."""
        while not self._closed.wait(_BEAT_S):
            try:
                if any(child.poll() is not None for child in self._children):
                    if not self._closed.is_set():
                        self.close()  # With NCCL, the others would wait for it.
                        raise DeviceLost("a rank of the language model has exited")
                elif self._lock.acquire(blocking=False):
                    try:
                        self._call(None)
                    finally:
                        self._lock.release()
            except DeviceLost as error:
                _log.error("%s", error)

    def _wait_for_all(self) -> None:
        deadline = time.monotonic() + JOIN_S
        while missing := [rank for rank in self._ranks if not self._store.check([f"ready/{rank}"])]:
            ended = [child.returncode for child in self._children if child.poll() is not None]
            if self._store.check(["error"]):
                raise TriptychError(self._store.get("error").decode())
            if ended:
                raise TriptychError(f"a rank exited with status {ended[0]} as it started")
            if time.monotonic() > deadline:
                raise TriptychError(f"ranks {missing} did not join within {JOIN_S} s")
            time.sleep(0.05)


def _listening_store(host: str, port: int) -> distributed.TCPStore:
    """Left to itself, the store would listen on every interface."""
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise TriptychError(
            f"cannot listen for ranks on {host}:{port} ({error.strerror}); check {HOST_VARIABLE} "
            "and rank_port"
        ) from error
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
