"""A peer's process."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from benchmarks.peers.environments import NoPeer, last_words, variables


class Peer:
    def __init__(self, process: "subprocess.Popen[str]", log: IO[str]) -> None:
        self._process = process
        self._log = log
        self.pid = process.pid

    def ask(self, *message: object) -> Any:
        """For one that is driven by lines of JSON."""
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(message), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            self._process.wait()
            self.check()
        return json.loads(line)

    def check(self) -> None:
        if self._process.poll() is not None:
            self._log.seek(0)
            raise NoPeer(f"it stopped: {last_words(self._log.read())}")


@contextmanager
def started(command: Sequence[str | Path], answers: bool = True, **more: str) -> Iterator[Peer]:
    """`more` are environment variables."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if answers else log,
            stderr=log,
            text=True,
            env=variables() | more,
            start_new_session=True,
        )
        try:
            yield Peer(process, log)
        finally:
            with suppress(subprocess.TimeoutExpired, BrokenPipeError):
                if not answers:
                    process.terminate()
                process.communicate(timeout=10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
