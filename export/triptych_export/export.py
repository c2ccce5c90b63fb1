"""`triptych export`: a SOURCE -> models in a Triton repository."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from triptych_contract.errors import TriptychError, quote
from triptych_contract.manifest import (
    RUNTIMES,
    Manifest,
    Measurement,
    check_name,
    default_name,
    write_manifest,
)
from triptych_contract.render import render
from triptych_contract.settings import Settings
from triptych_contract.tensors import POOLINGS
from triptych_export import targets
from triptych_export.gate.checks import Gate
from triptych_export.graphs.description import Precision
from triptych_export.parts import LanguagePart, VisionPart, precisions_to_try
from triptych_export.progress import say
from triptych_export.sources import Source, open_source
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
            ("--runtime", self.runtime, ("auto", *RUNTIMES)),
            ("--precision", self.precision, ("auto", *targets.PRECISIONS["tensorrt"])),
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
    *preferred, last = targets.candidates(options.runtime, options.precision)
    source = open_source(source_name)
    gate = None if options.skip_verify else Gate(source)
    for target in preferred:
        try:
            return _export_for(target, source, gate, repository, name, options)
        except TriptychError as error:
            say(f"Giving up on {target}: {error}")
    return _export_for(last, source, gate, repository, name, options)


def _export_for(
    target: targets.Target,
    source: Source,
    gate: Gate | None,
    repository: Path,
    name: str,
    options: ExportOptions,
) -> Manifest:
    say(f"Exporting {name} with {target}")
    spec = source.language_spec()
    manifest = Manifest(
        name,
        source.origin(repository),
        spec,
        source.vision_spec(),
        runtime=target.runtime,
        pooling=options.pooling,
        settings=target.settings(spec, options.settings),
        build=target.build,
    )
    files = render(manifest)
    with staged(repository, name, {path.partition("/")[0] for path in files}) as folder:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        vision = VisionPart(source.bridge, manifest) if source.bridge else None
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
    written: dict[str, Precision] = {}
    names = precisions_to_try(manifest, options.precision)
    for recipe in (recipe for name in names for recipe in part.recipes(name)):
        for graph, precision in zip(part.graphs, recipe, strict=True):
            if graph.name not in written or written[graph.name].label != precision.label:
                targets.write_graph(graph, precision, folder, manifest)
                written[graph.name] = precision
        labels = {graph: precision.label for graph, precision in written.items()}
        tried = replace(manifest, precisions=manifest.precisions | labels)
        try:
            found = check(folder, tried) if check else []
        except RuntimeError as error:  # Which is how torch reports CUDA's and a capture's failures.
            if not manifest.build.gpu:
                raise
            raise TriptychError(
                f"{part.graphs[0].name} does not run on {manifest.runtime} here; try another "
                f"--runtime, or --set cuda_graphs=0 ({error})"
            ) from error
        failures = "; ".join(
            f"{one.name} is {one.value:.3g} and must be {one.bound} {one.limit:g}"
            for one in found
            if not one.passed
        )
        if not failures:
            return replace(tried, fidelity=manifest.fidelity + found)
        say(f"Not close enough: {failures}")
    wider = "" if "fp32" in names else "use --precision auto, or "
    raise TriptychError(
        f"{part.graphs[0].name} fails the fidelity gate at --precision {options.precision}: "
        f"{failures}. Nothing was changed; {wider}pass --skip-verify to export it anyway"
    )
