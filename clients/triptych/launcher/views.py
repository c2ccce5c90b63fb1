"""A repository as Triton is shown it."""

import re
from pathlib import Path

from triptych_contract import layout
from triptych_contract.manifest import exports_in, read_manifest
from triptych_contract.placement import instances
from triptych_contract.serving import settings_for
from triptych_contract.settings import Choices


def link_view(view: Path, repository: Path, overrides: Choices) -> None:
    """Makes `view` a link, or where instance counts change, links beside configs that say so."""
    repository = repository.resolve()
    counts: dict[str, int] = {}
    if not any(key.endswith("_instances") for key in overrides):
        view.symlink_to(repository)
        return
    for name in exports_in(repository):
        manifest = read_manifest(repository, name)
        settings = settings_for(manifest, overrides)
        counts |= {name + role: instances(settings, role) for role in layout.stages(manifest)}
    view.mkdir()
    for entry in repository.iterdir():
        if entry.name not in counts:
            (view / entry.name).symlink_to(entry)
            continue
        model = view / entry.name
        model.mkdir()
        (model / "1").symlink_to(entry / "1")
        config = (entry / "config.pbtxt").read_text()
        changed = re.sub(r"(?<=KIND_CPU count: )\d+", str(counts[entry.name]), config)
        (model / "config.pbtxt").write_text(changed)
