"""Digests of values and of files, which are the same on every machine."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from triptych_contract.errors import TriptychError


def digest_of(*values: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def digest_of_files(folder: Path, paths: Iterable[Path]) -> str:
    """Of their contents and their places in `folder`, so a copy of the folder has the same."""
    digests = {}
    for path in paths:
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise TriptychError(f"cannot read {path}: {error.strerror}") from error
        digests[path.relative_to(folder).as_posix()] = digest
    return digest_of(digests)
