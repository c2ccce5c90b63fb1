"""Opening the model that a SOURCE holds."""

from pathlib import Path
from typing import cast

from triptych_contract.errors import TriptychError
from triptych_contract.language_families import those_that_generate
from triptych_contract.manifest import EncoderManifest, Manifest, Origin
from triptych_export.families.base import Source, SourceModel
from triptych_export.families.generating import GeneratingModel
from triptych_export.families.registry import ANY_ENCODER, family_of, open_as


def open_any_source(name: str, trust_remote_code: bool = False) -> SourceModel:
    source = Source(name, trust_remote_code=trust_remote_code)
    return open_as(family_of(source), source)


def open_source(name: str) -> GeneratingModel:
    """One that generates."""
    source = Source(name)
    family = family_of(source)
    if not family.generates:
        raise TriptychError(f"{name} is an encoder, not a language model; {those_that_generate()}")
    return cast(GeneratingModel, open_as(family, source))


def open_as_exported(source: Source, manifest: Manifest) -> SourceModel:
    """A model that was exported as an encoder stays one, even if its family now generates."""
    family = family_of(source)
    if isinstance(manifest, EncoderManifest) and not family.reads_images:
        family = ANY_ENCODER
    return open_as(family, source)


def recorded_source(origin: Origin, repository: Path, trust_remote_code: bool) -> Source:
    if origin.kind != "folder":
        return Source(origin.location, origin.revision, trust_remote_code)
    folder = (repository.resolve() / origin.location).resolve()
    if not folder.is_dir():
        raise TriptychError(f"the checkpoint is no longer at {folder}; name it with --source")
    return Source(str(folder), trust_remote_code=trust_remote_code)
