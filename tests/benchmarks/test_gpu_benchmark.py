"""The GPU report's and the benchmarks' own code, run small on the CPU. No speed is asserted."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import gpu_report
from benchmarks.host_time import host_milliseconds


@pytest.mark.long
def test_the_report_runs_every_step_at_tiny_shapes(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--tiny", "--seconds=900"]
    done = subprocess.run([*command, "--out", tmp_path / "report.json"], capture_output=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert done.returncode == 0, report["steps"]
    assert len(report["tests"]) > 80
    assert set(report["tests"].values()) == {"skipped"}
    ours = [row for row in report["rows"] if row["system"] == "torch fp32"]
    assert (len(ours), len(report["rows"])) == (8, 10)
    assert {"gate gpt2", "gate llama-3.2-1b"} <= report["steps"].keys()
    assert all("paged cache" in row["notices"][0] and row["median"] > 0 for row in ours)


def test_the_report_carries_on_past_a_failure(tmp_path, monkeypatch):
    def run_until(command, deadline, threads):
        if "--co" in command:
            return "ok", "a.py::one\n"
        if "a.py::one" in command:
            return "failed", "a.py::one FAILED [100%]"
        if command[3:5] == ["prepare", "gpt2"]:
            return "failed", "out of memory"
        return ("timed out", 'row: {"median": 1}\nhung') if "measure" in command else ("ok", "")

    monkeypatch.setattr(gpu_report, "run_until", run_until)
    report = gpu_report.Report(tmp_path / "report.json", 60, tiny=True)
    report.run(tmp_path)
    written = json.loads((tmp_path / "report.json").read_text())
    assert (report.passed, written["tests"]) == (False, {"a.py::one": "failed"})
    assert written["steps"]["prepare gpt2"]["log"] == "out of memory"
    assert written["rows"] == [{"median": 1}] * 2


def test_the_report_knows_where_every_gpu_test_is(root):
    files = [one for one in root.glob("tests/**/test_*.py") if one != Path(__file__)]
    marked = [str(one.relative_to(root)) for one in files if "mark.gpu" in one.read_text()]
    assert marked
    assert all(one.startswith(gpu_report.TEST_PATHS) for one in marked)


def test_a_step_that_hangs_is_ended_and_its_output_kept():
    command = [sys.executable, "-c", "import time; print('so far'); time.sleep(600)"]
    outcome, output = gpu_report.run_until(command, time.monotonic() + 2)
    assert (outcome, output.splitlines()[0]) == ("timed out", "so far")


def test_the_host_benchmark_times_a_part_of_a_step_and_the_whole():
    planning, whole = host_milliseconds(8, 20).values()
    assert 0 < planning < whole
