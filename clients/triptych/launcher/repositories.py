"""From `serve`'s arguments to repositories, exporting into the user's cache where needed."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from triptych_contract.errors import TriptychError
from triptych_contract.manifest import Manifest, exports_in, read_manifest
from triptych_contract.render import render
from triptych_contract.serving import check_settings, settings_for
from triptych_contract.settings import Choices, choices_for_export, format_settings
from triptych_export import STARTER
from triptych_export.cache import cached_repository, gpu_facts
from triptych_export.staging import finish_interrupted_export


def resolve(arguments: Sequence[str], settings: Choices | None = None) -> dict[Path, list[str]]:
    """Each repository, with the names of its exports."""
    found: dict[Path, list[str]] = {}
    for repository in dict.fromkeys(_repository(argument, settings) for argument in arguments):
        names = exports_in(repository)
        for name in names:
            manifest = read_manifest(repository, name)
            _check_models(repository, manifest)
            check_settings(manifest, settings_for(manifest, settings))
            if any(name in others for others in found.values()):
                raise TriptychError(
                    f"two exports are named {name}; export one of them with another --name"
                )
        found[repository] = names
    return found


def _check_models(repository: Path, manifest: Manifest) -> None:
    """Triton would call itself ready without a model that it never saw."""
    for path in render(manifest):
        if path.endswith("config.pbtxt") and not (repository / path).is_file():
            raise TriptychError(
                f"{repository / path} is missing, and the export {manifest.name} needs it; "
                "export it again, or delete its manifest and its other folders"
            )


def cached_export(source: str, settings: Choices | None = None) -> Path:
    """A repository in the cache that holds this source at the default precision."""
    fixed = choices_for_export(settings or {}, has_gpu=bool(gpu_facts()))
    flags = [f"--set={pair}" for pair in format_settings(fixed)]
    repository = cached_repository(source, flags)
    if not exports_in(repository):
        run_export(source, repository, flags)
    return repository


def run_export(source: str, repository: Path, flags: Sequence[str] = ()) -> None:
    """In a process of its own, so that torch does not stay in the server's memory."""
    command = [sys.executable, "-P", "-m", "triptych", "export", "--out", str(repository)]
    with subprocess.Popen([*command, *flags, "--", source], stdout=sys.__stderr__) as child:
        try:
            child.wait()
        except BaseException:
            child.terminate()
            child.wait()
            raise
    if child.returncode < 0:
        raise TriptychError(f"the export of {source} was killed by signal {-child.returncode}")
    if child.returncode:
        raise SystemExit(child.returncode)  # It has said why.


def _repository(argument: str, settings: Choices | None) -> Path:
    folder = Path(argument).expanduser()
    if argument != STARTER and folder.is_dir():
        finish_interrupted_export(folder)
        if exports_in(folder):
            for entry in folder.iterdir():
                if entry.is_dir() and not any(entry.glob("[0-9]*")):
                    raise TriptychError(
                        f"{entry} is not a model, and Triton takes every folder of a repository "
                        "for one; move it elsewhere"
                    )
            return folder.resolve()
        if any(folder.glob("*/config.pbtxt")):
            raise TriptychError(
                f"{argument} has model configs but no export; fill it with `triptych export`"
            )
    return cached_export(argument, settings)
