"""models and doctor."""

import dataclasses
import json

from typer import Exit

from triptych.client import Client
from triptych.commands.options import ApiKey, Json, Url
from triptych.progress import one_line
from triptych.results import ModelInfo

_SHORT_REVISION = 12


def models(url: Url = "localhost:8001", api_key: ApiKey = None, as_json: Json = False) -> None:
    """Show what a server offers.

    Example: triptych models --url gpu-box:8001
    """
    with Client(url, api_key=api_key) as client:
        found = client.models()
    name_width = max((len(one.name) for one in found), default=0)
    for one in found:
        if as_json:
            print(json.dumps(dataclasses.asdict(one)))
            continue
        reads = "text, images" if one.reads_images else "text"
        print(one_line(f"{one.name:<{name_width}}  {reads:<12}  {', '.join(one.tasks)}"))
        print(one_line(f"{'':<{name_width}}  {_identity(one)}"))


def _identity(info: ModelInfo) -> str:
    facts = {
        "source": info.source,
        "revision": info.revision and info.revision[:_SHORT_REVISION],
        "precision": info.precision,
        "width": info.width,
        "context_tokens": info.context_tokens,
        "export_id": info.export_id,
    }
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)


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
