"""`triptych verify`: the fidelity gate on an exported repository."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from triptych.cli.export_options import Trust, print_report
from triptych.cli.options import Json


def verify(
    repository: Annotated[Path, Argument(metavar="REPO")],
    name: Annotated[str | None, Option(help="Default: every export in REPO.")] = None,
    text: Annotated[Path | None, Option(help="Judge on this file's first 2,048 tokens.")] = None,
    images: Annotated[Path | None, Option(help="Judge on this folder's pictures.")] = None,
    source: Annotated[str | None, Option(help="The checkpoint, if it has moved.")] = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Compare an export with transformers. Exits 1 if it is outside the fidelity gate.

    Example: triptych verify models --text my-prose.txt
    """
    from triptych_export.verify import verify

    all_passed = True
    for manifest in verify(repository, name, text, images, source, trust_remote_code):
        passed = all(one.passed for one in manifest.fidelity)
        all_passed &= passed
        if as_json:
            lines = [{**dataclasses.asdict(one), "passed": one.passed} for one in manifest.fidelity]
            report = {"name": manifest.name, "passed": passed, "precisions": manifest.precisions}
            print(json.dumps({**report, "measurements": lines}))
        else:
            print_report(manifest)
    if not all_passed:
        raise Exit(1)
