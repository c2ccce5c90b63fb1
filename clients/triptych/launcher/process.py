"""One run of `tritonserver`, with the front that guards its HTTP ports."""

import os
import re
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import psutil

from triptych.front.config import FrontConfig
from triptych.launcher.binary import triton_command
from triptych.launcher.guarding import Policy, hide_secrets
from triptych.launcher.log import ServerLog
from triptych.launcher.private import PrivateHttp
from triptych.launcher.reloading import taking_reloads
from triptych.launcher.views import link_view
from triptych.servers.children import Child, end_with_parent
from triptych.servers.connections import raise_open_file_limit
from triptych.servers.draining import Drain
from triptych.servers.ports import Ports
from triptych_contract.errors import TriptychError
from triptych_contract.hang_ups import HANG_UPS_VARIABLE
from triptych_contract.manifest import Manifest, exports_in, read_manifest
from triptych_contract.serving import settings_for
from triptych_contract.settings import (
    LANGUAGE_MODELS_VARIABLE,
    OVERRIDES_VARIABLE,
    Choices,
    Settings,
    format_settings,
)

_EXIT_S = 5
# Beyond its tensors, a body has their names and shapes.
_BODY_MARGIN_BYTES = 2**20


def _is_dead(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class TritonServer:
    """A context manager: ready on entry, and gone on exit with its stages and shared memory."""

    def __init__(
        self,
        repositories: Sequence[Path],
        ports: Ports,
        settings: Choices | None = None,
        policy: Policy | None = None,
        drain: Drain | None = None,
    ) -> None:
        self._drain = drain or Drain()
        self._policy = policy or Policy()
        self._dead_since: dict[int, float] = {}
        self.ports = ports
        self._repositories = repositories
        self._settings = settings or {}
        self._shm_prefix = f"triptych_{uuid.uuid4().hex}_"
        self._links: dict[str, str] = {}
        self._stages: list[psutil.Process] = []

    def __enter__(self) -> Self:
        self.ports.check_free()
        raise_open_file_limit()
        with ExitStack() as stack:
            listeners = [
                stack.enter_context(self.ports.listen(kind, getattr(self.ports, kind)))
                for kind in ("http", "metrics")
            ]
            with self.ports.listen("grpc", self.ports.grpc):  # So that it is not among the free.
                self._private = PrivateHttp(Ports.free())
            plain = re.fullmatch(r"[\w/.-]+", tempfile.gettempdir())
            folder = tempfile.TemporaryDirectory(prefix="triptych-", dir=None if plain else "/tmp")
            scratch = Path(stack.enter_context(folder))
            hang_ups = scratch / "hang-ups"
            hang_ups.mkdir()
            front = Child(
                name="the front",
                module="triptych.front",
                config=self._front_config(hang_ups),
                listeners=listeners,
            )
            self.front = stack.enter_context(front)
            self._start(scratch, hang_ups)
            stack.callback(self._stop)
            if self._policy.reloads:
                stack.enter_context(taking_reloads(self.ports, self._private))
            self._wait_until_ready()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def fault(self) -> str | None:
        """What has died. Triton stays ready when a stage has, and leaves its requests hanging."""
        code = self._process.poll()
        if code is not None:
            return f"tritonserver exited with status {code}"
        dead = [stage.pid for stage in self._stages if _is_dead(stage)]
        if self._policy.reloads:  # Stages then come and go.
            dead = self._dead_for(1)
        return f"the stage with process id {dead[0]} died" if dead else None

    def _dead_for(self, seconds: float) -> list[int]:
        """Triton reaps at once the stages that it ends itself. One that died stays a zombie."""
        now = time.monotonic()
        dead = filter(_is_dead, psutil.Process(self.pid).children())
        self._dead_since = {stage.pid: self._dead_since.get(stage.pid, now) for stage in dead}
        return [pid for pid, since in self._dead_since.items() if now - since > seconds]

    def _manifests(self) -> list[Manifest]:
        return [read_manifest(at, name) for at in self._repositories for name in exports_in(at)]

    def _front_config(self, hang_ups: Path) -> FrontConfig:
        """Its limits are the largest of any export's. Each model keeps its own as well."""
        every = [settings_for(one, self._settings).limits for one in self._manifests()]
        every = every or [Settings().changed(self._settings).limits]
        return FrontConfig(
            triton=self._private.ports,
            secret=self._private.secret,
            access=self._policy.access,
            shared_memory=self._policy.shared_memory,
            max_body_bytes=max(one.max_request_bytes for one in every) + _BODY_MARGIN_BYTES,
            max_held_bytes=max(one.max_waiting_bytes for one in every),
            hang_ups=hang_ups,
        )

    def _start(self, scratch: Path, hang_ups: Path) -> None:
        command, environment = triton_command(scratch)
        environment[OVERRIDES_VARIABLE] = " ".join(format_settings(self._settings))
        environment[HANG_UPS_VARIABLE] = str(hang_ups)
        manifests = self._manifests()
        environment[LANGUAGE_MODELS_VARIABLE] = str(sum(one.generates for one in manifests) or 1)
        # Triton starts each stage through a shell, with its paths unquoted. So it is shown only
        # links with plain names, never a user's path.
        for index, repository in enumerate(self._repositories):
            link = scratch / f"repository-{index}"
            link_view(link, repository, self._settings)
            self._links[str(link)] = str(repository)
            command.append(f"--model-repository={link}")
        command += [
            *self._private.ports.flags("http", "metrics"),
            *self.ports.flags("grpc"),
            *self._policy.flags(self._private.secret),
            "--exit-timeout-secs=3",
            f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}",
            "--log-info=false",
        ]
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Its own group, so that Ctrl-C reaches us alone and the stop is orderly.
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
        assert self._process.stdout
        self.log = ServerLog(self._process.stdout)

    def _wait_until_ready(self) -> None:
        while not self._private.is_ready():
            if psutil.Process(self.pid).children():  # So it has read its flags.
                self._hide_secrets()
            # Triton waits for ever on a stage that dies as it starts.
            if self._process.poll() is not None or self._dead_for(5):
                failure = self.log.startup_failure(self._links)
                raise TriptychError(f"tritonserver did not start: {failure}")
            time.sleep(0.1)
        self._hide_secrets()
        self._stages = psutil.Process(self.pid).children()
        self.log.started = True

    def _hide_secrets(self) -> None:
        hide_secrets(self.pid, self._policy.flags(self._private.secret))

    def _wait_until_idle(self) -> None:
        """Once Triton is told to stop, a request can no longer move on to its next stage."""
        self._drain.begin()
        time.sleep(self._drain.delay_s)
        deadline = time.monotonic() + self._drain.timeout_s
        while time.monotonic() < deadline:
            time.sleep(0.3)  # Longer than the stages take to publish their counts.
            page = self._private.metrics()
            if page is None and self.fault():
                return
            if page and not re.search(r"^triptych_unfinished_requests\S* [1-9]", page, re.M):
                return

    def _stop(self) -> None:
        drain = self.log.started and not self.fault()
        self.log.started = False  # What it prints as it stops is noise.
        try:
            if drain:
                self._wait_until_idle()
                self.front.stop()  # Triton would wait for the connections that it keeps open.
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            for region in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
                region.unlink(missing_ok=True)
