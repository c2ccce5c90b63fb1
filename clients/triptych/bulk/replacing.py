"""An output file that is written beside its place, and takes that place when it is complete."""

import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from triptych.bulk.reading import STDIN
from triptych_contract.errors import TriptychError


class Replacement:
    """`partial` is `NAME.partial`. If `path` is a link, the file behind it is replaced.

    A device or a pipe, such as /dev/stdout, holds nothing to keep and is written directly.
    `option` is the one that named the file, for messages.
    """

    def __init__(self, path: Path, option: str = "--out") -> None:
        if path.is_dir():
            raise TriptychError(f"{option} takes a file, and {path} is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise TriptychError(f"{path} is read-only; choose another {option}")
        self._is_stream = path.exists() and not path.is_file()
        if self._is_stream:
            self._target = self.partial = path
        else:
            self._target = path.resolve() if path.is_symlink() else path
            self.partial = self._target.with_name(f"{self._target.name}.partial")

    def open(self, keep_bytes: int = 0) -> BinaryIO:
        """Writing goes on after the first `keep_bytes` of an earlier run's partial file."""
        if keep_bytes:
            resumed = self.partial.open("r+b")
            resumed.truncate(keep_bytes)
            resumed.seek(keep_bytes)
            return resumed
        file = self.partial.open("wb")
        if self._target.is_file():
            shutil.copymode(self._target, self.partial)
        return file

    def commit(self) -> None:
        """Call it once the file is closed."""
        if self._is_stream:
            return
        with self.partial.open("r+b") as file:
            os.fsync(file.fileno())
        self.partial.replace(self._target)


def refuse_to_overwrite(out: Path, inputs: Iterable[Path], option: str = "--out") -> None:
    """Files are compared by identity, so a link or a redirected standard input is caught too."""
    written = [path for path in (out, Replacement(out, option).partial) if path.is_file()]
    for source in inputs:
        # An input that is missing, or is a stream with no descriptor, is not the output.
        with suppress(OSError):
            status = os.fstat(sys.stdin.fileno()) if source == STDIN else source.stat()
            for path in written:
                if os.path.samestat(status, path.stat()):
                    raise TriptychError(f"{option} would overwrite {path}, which is to be read")
