"""What an earlier release wrote still opens.

Each `vN` folder holds two tiny random checkpoints, and a bridge and a repository made from them in
format version N. Never regenerate one: add a folder for a new version.
"""

from pathlib import Path

import pytest
from PIL import Image

from support.oracle import Oracle, error, unit
from support.serving import served
from triptych import InvalidRequest
from triptych_contract.manifest import FORMAT_VERSION
from triptych_export.export import ExportOptions, export
from triptych_export.gate.verify import verify

VERSIONS = [Path(__file__).with_name(f"v{number}") for number in range(1, FORMAT_VERSION + 1)]
pytestmark = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


def test_a_repository_serves_with_its_stored_options_and_verifies(folder):
    oracle, picture = Oracle(folder / "bridge"), Image.new("RGB", (9, 9), "teal")
    with served(folder / "repository") as server:
        vector = server.client.embed("old", "hi", image=picture)[0]
        answer = server.client.generate("old", "hi", image=picture, max_tokens=1, logprobs=True)
        with pytest.raises(InvalidRequest, match="max_items is 3"):
            server.client.embed("old", ["a"] * 4)
    (manifest,) = verify(folder / "repository")

    assert error(vector, unit(oracle.hidden("hi", picture).mean(0))) <= 0.03
    best = oracle.logprobs("hi", picture)[-1].max()
    assert answer.token_logprobs == [pytest.approx(best, abs=0.05)]
    assert {one.passed for one in manifest.fidelity} == {True}


def test_a_bridge_exports(folder, tmp_path):
    manifest = export(str(folder / "bridge"), tmp_path, ExportOptions(precision="fp32"))
    assert {one.passed for one in manifest.fidelity} == {True}
