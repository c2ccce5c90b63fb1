"""`triptych doctor`: what this machine can run."""

import dataclasses
import json

from typer import Exit

from triptych.cli.options import Json


def doctor(as_json: Json = False) -> None:
    """Show what this machine can run, and what is missing. Exits 1 if it cannot serve.

    Example: triptych doctor
    """
    from triptych.doctor import MISSING, examine

    findings = examine()
    for one in findings:
        plain = f"{one.state:<8}{one.subject:<15}{one.detail}"
        print(json.dumps(dataclasses.asdict(one)) if as_json else plain)
    if any(one.state == MISSING for one in findings):
        raise Exit(1)
