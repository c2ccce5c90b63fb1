"""`triptych export`: a SOURCE -> models in a Triton repository."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from triptych_contract.errors import TriptychError, quote
from triptych_contract.manifest import (
    Manifest,
    Measurement,
    check_name,
    default_name,
    write_manifest,
)
from triptych_contract.render import render
from triptych_contract.settings import Settings
from triptych_contract.tensors import POOLINGS
from triptych_export.gate.checks import VISION_GRAPHS, Gate
from triptych_export.graphs.int8 import Int8
from triptych_export.parts import LanguagePart, VisionPart
from triptych_export.progress import say
from triptych_export.sources import open_source
from triptych_export.staging import staged

Check = Callable[[Path, Manifest], list[Measurement]]


@dataclass(frozen=True)
class ExportOptions:
    name: str | None = None
    runtime: str = "auto"
    precision: str = "auto"
    pooling: str = "last"
    skip_verify: bool = False
    settings: dict[str, int] = field(default_factory=dict)

    def check(self) -> None:
        for flag, value, allowed in (
            ("--runtime", self.runtime, ("auto", "onnxruntime")),
            ("--precision", self.precision, ("auto", "fp32", "int8")),
            ("--pooling", self.pooling, POOLINGS),
        ):
            if value not in allowed:
                raise TriptychError(
                    f"{flag} {quote(value)} is not available; choose from {', '.join(allowed)}"
                )
        Settings().changed(self.settings)


def export(source_name: str, repository: Path, options: ExportOptions) -> Manifest:
    options.check()
    name = check_name(default_name(source_name) if options.name is None else options.name)
    source = open_source(source_name)
    manifest = Manifest(
        name,
        source.origin(repository),
        source.language_spec(),
        source.vision_spec(),
        pooling=options.pooling,
        precisions=dict.fromkeys(VISION_GRAPHS if source.bridge else (), "fp32"),
        settings=options.settings,
    )
    files = render(manifest)
    with staged(repository, name, {path.partition("/")[0] for path in files}) as folder:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        gate = None if options.skip_verify else Gate(source)
        vision = VisionPart(source.bridge, folder, manifest) if source.bridge else None
        if vision:
            manifest = _choose(vision, gate.vision if gate else None, folder, manifest, options)
        language = LanguagePart(source, vision, folder, manifest)
        manifest = _choose(language, gate.language if gate else None, folder, manifest, options)
        write_manifest(manifest, folder)
    return manifest


def _choose(
    part: LanguagePart | VisionPart,
    check: Check | None,
    folder: Path,
    manifest: Manifest,
    options: ExportOptions,
) -> Manifest:
    """Write the part at the first precision that passes, and record it."""
    recipes: list[Int8 | None] = [] if options.precision == "fp32" else [*part.int8_recipes()]
    if options.precision != "int8":
        recipes.append(None)
    for recipe in recipes:
        part.write(recipe)
        label = recipe.label if recipe else "fp32"
        tried = replace(manifest, precisions={**manifest.precisions, part.graph: label})
        found = check(folder, tried) if check else []
        failures = "; ".join(
            f"{one.name} is {one.value:.3g} and must be {one.bound} {one.limit:g}"
            for one in found
            if not one.passed
        )
        if not failures:
            return replace(tried, fidelity=manifest.fidelity + found)
        say(f"Not close enough: {failures}")
    wider = "use --precision auto, or " if options.precision == "int8" else ""
    raise TriptychError(
        f"{part.graph} fails the fidelity gate at --precision {options.precision}: {failures}. "
        f"Nothing was changed; {wider}pass --skip-verify to export it anyway"
    )
