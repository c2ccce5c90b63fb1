"""An output file that a later run of the same command carries on."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from triptych.bulk.replacing import Replacement
from triptych.bulk.rows import Row
from triptych.bulk.writing import JsonLines, Npy, Result, Writer
from triptych_contract.errors import TriptychError

_SAVE_EVERY_S = 1.0


class Output:
    """Results go to `NAME.partial`, which becomes `NAME` when it is finished.

    Until then, `NAME.progress` says how far it is whole, and what made it. Nothing is written
    before the first result.
    """

    def __init__(self, path: Path, command: str, export_id: str, rows: Iterator[Row]) -> None:
        """Takes the rows that are done already out of `rows`."""
        self._path = path
        self._export_id = export_id
        self._replacement = Replacement(path)
        self._note = path.with_name(f"{path.name}.progress")
        self._digest = hashlib.sha256(command.encode())
        self._writer: Writer | None = None
        self._saved_at = 0.0
        self._state: dict[str, Any] = {"rows": 0, "failed": 0, "bytes": 0, "writer": {}}
        if self._note.exists() and self._replacement.partial.exists():
            self._resume(rows)
        self.num_done: int = self._state["rows"]
        self.num_failed: int = self._state["failed"]

    def add(self, row: Row, place: dict[str, Any], result: Result | str) -> None:
        self._writer = self._writer or self._open()
        self._writer.write(place, result)
        self._absorb(row)
        self.num_done += 1
        self.num_failed += isinstance(result, str)
        if time.monotonic() > self._saved_at + _SAVE_EVERY_S:
            self.save()

    def save(self) -> None:
        if not self._writer:
            return
        self._state = {
            "rows": self.num_done,
            "failed": self.num_failed,
            "export_id": self._export_id,
            "digest": self._digest.hexdigest(),
            "writer": self._writer.settle(),
            "bytes": self._file.tell(),
        }
        self._file.flush()
        os.fsync(self._file.fileno())
        partial = self._note.with_name(f"{self._note.name}.new")
        partial.write_text(json.dumps(self._state))
        partial.replace(self._note)
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        self.save()
        self.close()
        self._replacement.commit()
        self._note.unlink(missing_ok=True)

    def close(self) -> None:
        if self._writer:
            self._file.close()

    def _absorb(self, row: Row) -> None:
        self._digest.update(ascii((row.text, str(row.image), row.pair, row.id, row.error)).encode())

    def _resume(self, rows: Iterator[Row]) -> None:
        try:
            self._state = json.loads(self._note.read_bytes())
            for row in islice(rows, self._state["rows"]):
                self._absorb(row)
            whole = self._replacement.partial.stat().st_size >= self._state["bytes"]
            same = whole and self._digest.hexdigest() == self._state["digest"]
        except (OSError, ValueError, KeyError, TypeError):
            same = False
        if not same:
            raise TriptychError(
                f"{self._replacement.partial} is the unfinished work of another command or input; "
                f"choose another --out, or delete {self._note} to start again"
            )
        if self._state.get("export_id") != self._export_id:
            raise TriptychError(
                f"{self._replacement.partial} was begun with another export of this model, and its "
                f"results cannot be mixed with those of {self._export_id}; serve that export "
                f"({self._state.get('export_id', 'not recorded')}), or delete {self._note} to "
                "start again"
            )

    def _open(self) -> Writer:
        self._file = file = self._replacement.open(keep_bytes=self._state["bytes"])
        is_array = self._path.suffix.lower() == ".npy"
        return Npy(file, **self._state["writer"]) if is_array else JsonLines(file)
