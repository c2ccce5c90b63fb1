"""The work on an index that is not yet written: `NAME.progress`, an SQLite database.

It has the vectors by their items' digests, so it serves any input, and a killed run loses only its
last few batches. Its lock keeps a second run away from the same index.
"""

import json
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from triptych.index.layout import GROUP_ROWS, EmbeddingConfig
from triptych.index.reading import Index, Vectors
from triptych_contract.errors import TriptychError

_SAVE_EVERY_S = 1.0
_SETUP = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA page_size = 16384;
    PRAGMA cache_size = -131072;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS config (json BLOB);
    CREATE TABLE IF NOT EXISTS vectors (digest TEXT PRIMARY KEY, vector BLOB);
    CREATE TABLE IF NOT EXISTS files (image TEXT PRIMARY KEY, stamp TEXT, digest TEXT);
    DROP TABLE IF EXISTS records;
    CREATE TABLE records (
        position INTEGER PRIMARY KEY,
        text TEXT, image TEXT, line INTEGER, error TEXT, digest TEXT, stamp TEXT, columns TEXT
    );
    DROP TABLE IF EXISTS old_digests;
    CREATE TABLE old_digests (digest TEXT);
    COMMIT;
"""


@dataclass(frozen=True)
class Record:
    """A row of the index, but for its vector. With an `error`, it gets none."""

    text: str | None
    image: str | None
    line: int | None
    error: str | None
    digest: str | None
    stamp: str | None
    columns: Mapping[str, object]


@contextmanager
def open_journal(index: Path, config: EmbeddingConfig, rebuild: bool) -> Iterator["Journal"]:
    """The file is kept only if the block fails after some vector has come from the server."""
    path = index.with_name(f"{index.name}.progress")
    if not path.exists():
        path.touch()
        if index.exists():
            shutil.copymode(index, path)
    journal = None
    is_finished = False
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            journal = Journal(path, database, config, rebuild)
            try:
                yield journal
                is_finished = True
            finally:
                database.commit()
    except sqlite3.Error as error:
        raise TriptychError(_explained(path, error)) from error
    finally:
        if journal and (is_finished or not journal.has_work):
            path.unlink(missing_ok=True)


def _explained(path: Path, error: sqlite3.Error) -> str:
    code = getattr(error, "sqlite_errorcode", None)
    if code == sqlite3.SQLITE_BUSY:
        return f"another run is writing this index, and holds {path}"
    if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
        return f"{path} is damaged, or is another program's; delete it to start again"
    return f"cannot write {path}: {error}"


class Journal:
    def __init__(
        self, path: Path, database: sqlite3.Connection, config: EmbeddingConfig, rebuild: bool
    ) -> None:
        self._database = database
        self._config = config
        self._saved_at = 0.0
        database.executescript(_SETUP)
        # The config is stored with the first vector from the server, and so marks work to keep.
        stored = database.execute("SELECT json FROM config").fetchone()
        begun_with = msgspec.json.decode(stored[0], type=EmbeddingConfig) if stored else None
        self.has_work = begun_with == config
        if begun_with and not self.has_work and not rebuild:
            raise TriptychError(
                f"{path} is unfinished work that was made with "
                f"{begun_with.difference_from(config)}; their vectors cannot be mixed, so finish "
                "that run, choose another --out, or pass --rebuild"
            )
        if not self.has_work:
            database.execute("DELETE FROM config")
            database.execute("DELETE FROM vectors")
            database.commit()

    def take_over(self, old: Index) -> None:
        """Learn the vectors and the files of an index that has this config."""
        for rows, vectors in old.rows_and_vectors(["image", "stamp", "digest", "error"]):
            good = [at for at, row in enumerate(rows) if row["error"] is None]
            self._database.executemany(
                "INSERT OR IGNORE INTO vectors VALUES (?, ?)",
                ((rows[at]["digest"], vectors[at].tobytes()) for at in good),
            )
            self._database.executemany(
                "INSERT INTO old_digests VALUES (:digest)", (rows[at] for at in good)
            )
            self._database.executemany(
                "INSERT OR IGNORE INTO files VALUES (:image, :stamp, :digest)",
                (rows[at] for at in good if rows[at]["stamp"]),
            )

    def drops_most_of_the_old_index(self) -> bool:
        query = "SELECT avg(digest IN (SELECT digest FROM records WHERE digest NOT NULL))"
        (kept_share,) = self._database.execute(f"{query} FROM old_digests").fetchone()
        return kept_share is not None and kept_share < 0.5

    def digest_of_file(self, image: str, stamp: str) -> str | None:
        """None unless the file is as it was when it was last read."""
        query = "SELECT digest FROM files WHERE image = ? AND stamp = ?"
        found = self._database.execute(query, (image, stamp)).fetchone()
        return found[0] if found else None

    def add_file(self, image: str, stamp: str, digest: str) -> None:
        query = "INSERT OR REPLACE INTO files VALUES (?, ?, ?)"
        self._database.execute(query, (image, stamp, digest))

    def has_vector(self, digest: str) -> bool:
        query = "SELECT 1 FROM vectors WHERE digest = ?"
        return self._database.execute(query, (digest,)).fetchone() is not None

    def add_vector(self, digest: str, vector: Vectors) -> None:
        if not self.has_work:
            config = msgspec.json.encode(self._config)
            self._database.execute("INSERT INTO config VALUES (?)", (config,))
            self.has_work = True
        query = "INSERT OR IGNORE INTO vectors VALUES (?, ?)"
        self._database.execute(query, (digest, vector.tobytes()))

    def add_record(self, position: int, record: Record) -> None:
        """Records may come in any order."""
        self._database.execute(
            "INSERT INTO records VALUES "
            "(:position, :text, :image, :line, :error, :digest, :stamp, :columns)",
            vars(record) | {"position": position, "columns": json.dumps(record.columns)},
        )

    def save_now_and_then(self) -> None:
        if time.monotonic() > self._saved_at + _SAVE_EVERY_S:
            self._database.commit()
            self._saved_at = time.monotonic()

    def width(self) -> int:
        (num_bytes,) = self._database.execute("SELECT length(vector) FROM vectors").fetchone()
        return int(num_bytes) // 4

    def groups(self) -> Iterator[list[tuple[Record, bytes | None]]]:
        """The records in order, each with its vector's bytes."""
        cursor = self._database.execute(
            "SELECT text, image, line, error, digest, stamp, columns, vector "
            "FROM records LEFT JOIN vectors USING (digest) ORDER BY position"
        )
        cursor.row_factory = sqlite3.Row
        while rows := cursor.fetchmany(GROUP_ROWS):
            yield [(_record_of(row), row["vector"]) for row in rows]


def _record_of(row: sqlite3.Row) -> Record:
    return Record(
        text=row["text"],
        image=row["image"],
        line=row["line"],
        error=row["error"],
        digest=row["digest"],
        stamp=row["stamp"],
        # A number beyond a float's range was read as infinity, which JSON does not have.
        columns=json.loads(row["columns"], parse_constant=lambda _: None),
    )
