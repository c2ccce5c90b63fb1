"""Following docs/families.md, in a copy of the source, gives a family that the server runs."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from support.serving import serving
from triptych_contract.manifest import read_manifest

pytestmark = pytest.mark.slow

# A comment before a code block says what a reader does with it.
STEP = re.compile(r"<!-- (\w+):? ?(\S*) -->\n```\w+\n(.*?)```", re.S)
REGISTRY = "LANGUAGE_FAMILIES = [\n"


def run(command, *more):
    program, *arguments = shlex.split(command)
    start = {"python": [sys.executable], "triptych": [sys.executable, "-m", "triptych"]}[program]
    done = subprocess.run([*start, *arguments, *more], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_toy_family_passes_the_gate_and_is_served(root, tmp_path, monkeypatch):
    shutil.copytree(root / "python_backend", tmp_path / "python_backend")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "python_backend"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    *steps, serve, call = STEP.findall((root / "docs/families.md").read_text())
    assert (serve[0], call[0]) == ("serve", "call")

    for action, path, block in steps:
        if action == "write":
            (tmp_path / path).write_text(block)
        elif action == "register":
            before, after = (tmp_path / path).read_text().split(REGISTRY)
            (tmp_path / path).write_text(before + REGISTRY + block + after)
        else:
            run(block)
    manifest = read_manifest(tmp_path / "toy_models", "toy")
    assert manifest.generates
    assert manifest.fidelity
    assert all(one.passed for one in manifest.fidelity)

    prompt = shlex.split(call[2])[-1]
    with serving(*shlex.split(serve[2])[2:]) as (_, ports, client):
        answer = client.generate("toy", prompt)
        printed = run(call[2], "--url", ports.url(ports.grpc))
    ids = transformers.AutoTokenizer.from_pretrained("toy").encode(prompt)
    reference = transformers.AutoModelForCausalLM.from_pretrained("toy")
    (expected,) = reference.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)
    assert answer.token_ids[:8] == expected[len(ids) :].tolist()
    assert printed.strip()
