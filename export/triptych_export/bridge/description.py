"""A bridge's `bridge.json`, and the two frozen checkpoints that it names. This loads no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triptych_contract.digests import digest_of
from triptych_contract.errors import TriptychError, quote
from triptych_export.checkpoint import Checkpoint, open_checkpoint, read_json
from triptych_export.revisions import checkpoint_revision, folder_revision

# Version 2 added the `weights_digest` of a local checkpoint.
FORMAT_VERSION = 2
DESCRIPTION = "bridge.json"


@dataclass(frozen=True)
class Frozen:
    """A hub id with its commit as `revision`, or an absolute path with a digest of its weights."""

    source: str
    revision: str | None
    weights_digest: str | None = None

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Frozen":
        digest = None if checkpoint.revision else checkpoint.weights_digest()
        return Frozen(checkpoint.source, checkpoint.revision, digest)

    def find(self, bridge_folder: Path) -> Checkpoint:
        """A local checkpoint that has left its recorded place is looked for beside the bridge."""
        source = Path(self.source)
        beside = bridge_folder.resolve().parent / source.name
        if source.is_absolute() and not source.is_dir() and beside.is_dir():
            return open_checkpoint(str(beside))
        return open_checkpoint(self.source, self.revision)

    def open(self, bridge_folder: Path) -> Checkpoint:
        checkpoint = self.find(bridge_folder)
        if self.weights_digest and checkpoint.weights_digest() != self.weights_digest:
            raise TriptychError(
                f"the weights in {checkpoint.source} have changed since the bridge {bridge_folder} "
                "was trained against them; put the old ones back, or train a new bridge"
            )
        return checkpoint


@dataclass(frozen=True)
class Description:
    vision: Frozen
    language_model: Frozen
    qformer: dict[str, Any]


def read_description(folder: Path) -> Description:
    path = folder / DESCRIPTION
    values = read_json(path)
    version = values.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise TriptychError(
            f"{path} has format version {quote(version)}, and this release reads "
            f"up to {FORMAT_VERSION}; upgrade Triptych"
        )
    try:
        return Description(
            Frozen(**values["vision"]), Frozen(**values["language_model"]), values["qformer"]
        )
    except KeyError as error:
        raise TriptychError(f"{path} lacks the key {error}") from error
    except TypeError as error:
        raise TriptychError(f"{path} must give each checkpoint's source and revision") from error


def bridge_revision(folder: Path) -> str:
    """A digest of its own files and of both checkpoints' revisions. The hub is not asked."""
    description = read_description(folder)
    frozen = [
        one.revision or checkpoint_revision(one.find(folder))
        for one in (description.vision, description.language_model)
    ]
    return digest_of(folder_revision(folder), *frozen)
