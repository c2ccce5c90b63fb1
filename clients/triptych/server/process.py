"""One run of `tritonserver`."""

import ctypes
import http.client
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import psutil

from triptych.server.binary import triton_command
from triptych.server.draining import Drain
from triptych.server.ports import Ports
from triptych.server.views import link_view
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import exports_in, read_manifest
from triptych_contract.notices import NOTICE
from triptych_contract.settings import LANGUAGE_MODELS_VARIABLE, OVERRIDES_VARIABLE

_EXIT_S = 5
_PR_SET_PDEATHSIG = 1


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
        settings: Mapping[str, int] | None = None,
        reloads: bool = False,
        drain: Drain | None = None,
    ) -> None:
        self._drain = drain or Drain()
        self._reloads = reloads
        self._dead_since: dict[int, float] = {}
        self.ports = ports
        self._repositories = repositories
        self._settings = settings or {}
        self._shm_prefix = f"triptych_{uuid.uuid4().hex}_"
        self._startup_log: deque[str] = deque(maxlen=400)
        self.notices: deque[str] = deque(maxlen=100)
        self._links: dict[str, str] = {}
        self._ready = False
        self._stages: list[psutil.Process] = []

    def __enter__(self) -> Self:
        self.ports.check_free()
        with ExitStack() as stack:
            plain = re.fullmatch(r"[\w/.-]+", tempfile.gettempdir())
            folder = tempfile.TemporaryDirectory(prefix="triptych-", dir=None if plain else "/tmp")
            scratch = stack.enter_context(folder)
            self._start(Path(scratch))
            stack.callback(self._stop)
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
        if (code := self._process.poll()) is not None:
            return f"tritonserver exited with status {code}"
        dead = [stage.pid for stage in self._stages if _is_dead(stage)]
        if self._reloads:  # Stages then come and go.
            dead = self._dead_for(1)
        return f"the stage with process id {dead[0]} died" if dead else None

    def _dead_for(self, seconds: float) -> list[int]:
        """Triton reaps at once the stages that it ends itself. One that died stays a zombie."""
        now, dead = time.monotonic(), filter(_is_dead, psutil.Process(self.pid).children())
        self._dead_since = {stage.pid: self._dead_since.get(stage.pid, now) for stage in dead}
        return [pid for pid, since in self._dead_since.items() if now - since > seconds]

    def _start(self, scratch: Path) -> None:
        command, environment = triton_command(scratch)
        environment[OVERRIDES_VARIABLE] = " ".join(f"{k}={v}" for k, v in self._settings.items())
        manifests = [
            read_manifest(at, name) for at in self._repositories for name in exports_in(at)
        ]
        environment[LANGUAGE_MODELS_VARIABLE] = str(sum(one.generates for one in manifests) or 1)
        # Triton starts each stage through a shell, with its paths unquoted. So it is shown only
        # links with plain names, never a user's path.
        for index, repository in enumerate(self._repositories):
            link_view(link := scratch / f"repository-{index}", repository, self._settings)
            self._links[str(link)] = str(repository)
            command.append(f"--model-repository={link}")
        command += [
            *self.ports.flags(),
            "--exit-timeout-secs=3",
            f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}",
            "--log-info=false",
            *["--model-control-mode=explicit", "--load-model=*"] * self._reloads,
        ]
        prctl = ctypes.CDLL(None).prctl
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
            # If we are killed outright, Triton stops too.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def _read_log(self) -> None:
        """Start-up is noisy about absent GPUs, so only its notices are shown unless it fails."""
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if "pinned system memory" in line:
                    continue  # There is none without a GPU, and none is needed.
                if line.startswith(NOTICE):
                    self.notices.append(line.removeprefix(NOTICE).strip())
                if self._ready or line.startswith(NOTICE):
                    with suppress(OSError, ValueError):  # Triton blocks if we stop reading.
                        sys.stderr.write(line.removeprefix(NOTICE))
                else:
                    self._startup_log.append(line)

    def _wait_until_ready(self) -> None:
        while not self._answers_ready():
            # Triton waits for ever on a stage that dies as it starts.
            if self._process.poll() is not None or self._dead_for(5):
                self._reader.join(2)
                raise TriptychError(f"tritonserver did not start: {self._startup_failure()}")
            time.sleep(0.1)
        self._stages = psutil.Process(self.pid).children()
        self._ready = True

    def _answers_ready(self) -> bool:
        return self._get(self.ports.http, "/v2/health/ready") is not None

    def _get(self, port: int, path: str) -> str | None:
        connection = http.client.HTTPConnection(self.ports.url(port), timeout=2)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read().decode() if response.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()

    def _wait_until_idle(self) -> None:
        """Once Triton is told to stop, a request can no longer move on to its next stage."""
        self._drain.begun.set()
        time.sleep(self._drain.delay_s)
        deadline = time.monotonic() + self._drain.timeout_s
        while time.monotonic() < deadline:
            time.sleep(0.3)  # Longer than the stages take to publish their counts.
            page = self._get(self.ports.metrics, "/metrics")
            if page is None and self.fault():
                return
            if page and not re.search(r"^triptych_unfinished_requests\S* [1-9]", page, re.M):
                return

    def _startup_failure(self) -> str:
        log = "".join(self._startup_log)
        for link, repository in self._links.items():
            log = log.replace(f"{link}/", f"{repository}/")
        if re.search(r"shared memory (region|pool).*(No space|size|initialize)", log):
            return "/dev/shm is too small or full; enlarge it (Docker: --shm-size=2g)"
        if found := re.search(
            r"failed to load ('.*?') version \d+: (?:\w+: )*(.*?)(\\n|\"?$)", log, re.M
        ):
            return f"{found[1]} failed to load: {found[2]}"
        return "its log ends with\n" + "\n".join(log.splitlines()[-15:])

    def _stop(self) -> None:
        drain, self._ready = self._ready and not self.fault(), False
        try:
            if drain:
                self._wait_until_idle()
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            for region in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
                region.unlink(missing_ok=True)
