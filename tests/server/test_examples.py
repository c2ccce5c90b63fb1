"""The manual's commands and `clients/examples`, against `starter`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import manual
from support.serving import api_for

CAPTION = "a photo of a stop sign"


@pytest.fixture
def run(tmp_path):
    def printed(*command):
        environment = os.environ | {"no_proxy": "127.0.0.1"}
        return subprocess.check_output(
            command, text=True, cwd=tmp_path, env=environment, timeout=300
        )

    manual.prepare(tmp_path)
    return printed


@pytest.mark.slow
def test_the_manuals_commands_run(starter, root, run, tmp_path):
    with api_for(starter.url) as api:
        found = manual.examples(
            manual.read_pages(root), Path(sys.executable).parent, starter.ports, api
        )
        outputs = [run(*command) for command in found]
    assert sum(CAPTION in output for output in outputs) >= 3
    assert CAPTION in (tmp_path / "captions.jsonl").read_text()


@pytest.mark.slow
def test_every_example_runs(starter, root, run):
    http, folder = starter.ports.url(starter.ports.http), root / "clients/examples"
    with api_for(starter.url) as api:
        cases = {
            "curl.sh": (["dog.jpg", http, api], [CAPTION, "text_completion", "relevance_score"]),
            "openai_sdk.py": (["dog.jpg", f"{api}/v1"], [CAPTION, "Vectors: (2, 768)"]),
            "tritonclient_grpc.py": (
                [starter.url],
                [
                    starter.client.generate("starter", "Once upon a time", max_tokens=4).text,
                    "(2, 768)",
                ],
            ),
            "tritonclient_http.py": ([http], ["Vectors: (2, 768)"]),
        }
        assert list(cases) == sorted(path.name for path in folder.glob("*.*"))
        for name, (arguments, expected) in cases.items():
            printed = run(
                "sh" if name.endswith("sh") else sys.executable, folder / name, *arguments
            )
            assert [words for words in expected if words not in printed] == []
