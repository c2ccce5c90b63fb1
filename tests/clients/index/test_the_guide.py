"""The guide's commands for texts, as they are printed, with the published models."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sentence_transformers import SentenceTransformer

from support.serving import run_cli, serving

pytestmark = pytest.mark.models


def test_banking77_is_embedded_and_searched(root, public_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = Path(shutil.copy(public_data("text/banking77_test.csv"), tmp_path))
    section = (root / "docs/search.md").read_text().split("## Texts\n")[1].split("\n## ")[0]
    serve, embed, search, rerank = map(shlex.split, re.findall(r"^triptych (.*)", section, re.M))

    with serving(*serve[1:], ready_within_s=900) as (_, ports, _):
        url = f"--url={ports.url(ports.grpc)}"
        runs = [run_cli(*command, url) for command in (embed, search, rerank, embed)]

    print(*(run.stdout + run.stderr for run in runs), sep="\n")
    assert [run.returncode for run in runs] == [0] * 4
    assert "0 embedded, 3080 reused" in runs[-1].stderr
    assert runs[2].stdout.splitlines()[0].endswith("\tcategory=lost_or_stolen_card")

    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    index = pq.read_table(embed[-1])
    assert index.select(["text", "category"]).to_pylist() == rows
    # The default precision is int8, and the gate allows its vectors an error of 3%.
    reference = SentenceTransformer(serve[1])
    theirs = reference.encode([row["text"] for row in rows])
    ours = np.stack(index["embedding"].to_numpy())
    assert np.sqrt(np.square(ours - theirs).sum(1).mean()) <= 0.03
    nearest = rows[(theirs @ reference.encode(search[2])).argmax()]
    assert runs[1].stdout.split("\t")[1] == nearest["text"]
