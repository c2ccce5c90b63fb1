"""`make gpu-report`: every GPU test and the GPU benchmark, into one JSON file.

It needs no network. Each step is a process of its own with a deadline, so one that fails or hangs
costs only its own results, and the file is written again after each. The tests and the exports run
side by side. The benchmarks then have the GPU to themselves.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import gpu
from benchmarks.gpu_step import ROW
from benchmarks.gpu_workloads import WORKLOADS
from triptych_backend.runtime.cores import usable_cores
from triptych_backend.runtime.device.hardware import gpu_name

_ROOT = Path(__file__).parents[2]
# The quickest first. Other test files import packages that an offline machine may lack.
TEST_PATHS = ("tests/backend/runtime/test_kernels.py", "tests/gpu")
_PYTEST = [sys.executable, "-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider"]
_OUTCOME = re.compile(r"^(\S+::.+?) (PASSED|FAILED|ERROR|SKIPPED)\b", re.MULTILINE)
_MOST_TEST_PROCESSES = 8
_SHARE_BEFORE_TIMING = 0.55
_STOPPING_S = 3
_LOG_CHARS = 6000


class Report:
    def __init__(self, path: Path, seconds: float, tiny: bool) -> None:
        self._path = path
        self._seconds = seconds
        self._tiny = tiny
        self._began = time.monotonic()
        self._lock = threading.Lock()
        packages = {one.name: one.version for one in metadata.distributions()}
        wanted = ("torch", "triton", "transformers", "tensorrt", "tensorrt_rtx", "tensorrt-rtx")
        self.values: dict[str, Any] = {
            "gpu": gpu_name(),
            "cores": usable_cores(),
            "versions": {name: packages[name] for name in wanted if name in packages},
            "tiny": tiny,
            "steps": {},
            "tests": {},
            "rows": [],
        }

    @property
    def passed(self) -> bool:
        steps = self.values["steps"].values()
        tests = self.values["tests"].values()
        return all(one["outcome"] == "ok" for one in steps) and set(tests) <= {"passed", "skipped"}

    def run(self, scratch: Path) -> None:
        first_deadline = self._began + _SHARE_BEFORE_TIMING * self._seconds
        with ThreadPoolExecutor(len(WORKLOADS) + _MOST_TEST_PROCESSES) as pool:
            exports = {
                name: pool.submit(self._prepare, name, scratch, first_deadline)
                for name in WORKLOADS
            }
            listing = [*_PYTEST, "--co", "-q", *TEST_PATHS]
            _, listed = self._step("list the tests", listing, first_deadline)
            tests = [line for line in listed.splitlines() if "::" in line]
            self.values["tests"] = dict.fromkeys(tests, "not run")
            count = min(len(tests), _MOST_TEST_PROCESSES, max(1, usable_cores() // 2))
            for number in range(count):
                temporary = f"--basetemp={scratch / f'tests-{number}'}"
                command = [*_PYTEST, "-v", "--tb=short", temporary, *tests[number::count]]
                pool.submit(self._step, f"tests, part {number + 1}", command, first_deadline)
        ready = [name for name, future in exports.items() if future.result()]
        for number, name in enumerate(ready):
            # One that hangs leaves the others some of the time.
            left = self._began + self._seconds - time.monotonic()
            share = min(1, 1.5 / (len(ready) - number))
            self._own_step("measure", name, scratch, time.monotonic() + share * left)

    def _prepare(self, name: str, scratch: Path, deadline: float) -> bool:
        """A workload that fails the gate is timed all the same, and the report has both."""
        is_ready = self._own_step("prepare", name, scratch, deadline)
        if is_ready and WORKLOADS[name].gate_is_quick:
            self._own_step("gate", name, scratch, deadline)
        return is_ready

    def _own_step(self, kind: str, name: str, scratch: Path, deadline: float) -> bool:
        command = [sys.executable, "-m", "benchmarks.gpu_step", kind, name, str(scratch / name)]
        if self._tiny:
            command.append("--tiny")
        return self._step(f"{kind} {name}", command, deadline, max(1, usable_cores() // 3))[0]

    def _step(
        self, name: str, command: list[str], deadline: float, threads: int = 1
    ) -> tuple[bool, str]:
        began = time.monotonic()
        outcome, output = run_until(command, deadline, threads)
        step: dict[str, Any] = {"outcome": outcome, "seconds": round(time.monotonic() - began, 1)}
        if outcome != "ok":
            step["log"] = output[-_LOG_CHARS:]
        rows = [line.removeprefix(ROW) for line in output.splitlines() if line.startswith(ROW)]
        with self._lock:
            self.values["steps"][name] = step
            self.values["tests"] |= {test: word.lower() for test, word in _OUTCOME.findall(output)}
            self.values["rows"] += map(json.loads, rows)
            self.values["seconds"] = round(time.monotonic() - self._began, 1)
            beside = self._path.with_name(f".{self._path.name}.new")
            beside.write_text(json.dumps(self.values, indent=2) + "\n")
            beside.replace(self._path)
        print(f"{name}: {outcome}, in {step['seconds']} s", flush=True)
        return outcome == "ok", output


def run_until(command: list[str], deadline: float, threads: int = 1) -> tuple[str, str]:
    """Gives `ok`, `failed` or `timed out`, and all that it printed."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "COLUMNS": "300"}
    environment["OMP_NUM_THREADS"] = str(threads)  # Many steps share the cores.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=_ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            outcome = "failed" if process.wait(max(0, deadline - time.monotonic())) else "ok"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
            process.send_signal(signal.SIGINT)  # It then stops its servers and says where it was.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOPPING_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return outcome, log.read()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--seconds", type=float, default=455, help="for all the steps together")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, which need no GPU")
    arguments = parser.parse_args()
    if not (arguments.tiny or gpu_name()):
        parser.error("torch sees no GPU; --tiny runs the same steps on the CPU")
    report = Report(arguments.out, arguments.seconds, arguments.tiny)
    with tempfile.TemporaryDirectory() as scratch:
        report.run(Path(scratch))
    print(gpu.format_gpu_report(report.values))
    print(f"Wrote {arguments.out}")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
