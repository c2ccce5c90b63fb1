"""What an index holds: its own columns, and the facts in its Parquet metadata."""

from dataclasses import asdict, dataclass, fields

import pyarrow as pa

FORMAT = 1
METADATA_KEY = b"triptych"
EMBEDDING = "embedding"
# `digest` names what was embedded. `stamp` says whether an image must be read to know that.
FIRST_FIELDS = [("text", pa.string()), ("image", pa.string())]
LAST_FIELDS = [
    ("line", pa.int64()),
    ("error", pa.string()),
    ("digest", pa.string()),
    ("stamp", pa.string()),
]
OWN_COLUMNS = [*(name for name, _ in FIRST_FIELDS + LAST_FIELDS), EMBEDDING]
# Readers and writers hold this many rows at a time.
GROUP_ROWS = 8192


@dataclass(frozen=True)
class EmbedOptions:
    """Inputs of the task `embed`. None is the export's default."""

    pooling: str | None = None
    normalize: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: int | None = None


@dataclass(frozen=True)
class EmbeddingConfig:
    """All that decides an item's vector. Vectors of two recipes never share an index."""

    export_id: str
    options: EmbedOptions

    def difference_from(self, wanted: "EmbeddingConfig") -> str:
        """The words that follow "was made with"."""
        if self.export_id != wanted.export_id:
            return f"the export {self.export_id}, not {wanted.export_id}"
        differences = [
            f"{one.name} {self._shown(one.name)}, not {wanted._shown(one.name)}"
            for one in fields(EmbedOptions)
            if getattr(self.options, one.name) != getattr(wanted.options, one.name)
        ]
        return " and ".join(differences)

    def _shown(self, option: str) -> str:
        value = asdict(self.options)[option]
        return "unset" if value is None else repr(value)


@dataclass(frozen=True)
class CarriedColumn:
    """A column of the input. With `is_json`, each of its values is stored as JSON text."""

    name: str
    stored_name: str
    is_json: bool


@dataclass(frozen=True)
class Facts:
    """`folder` is where the index was written. `source` is its input, stored as an image is."""

    format: int
    model: str
    config: EmbeddingConfig
    folder: str
    source: str | None
    columns: list[CarriedColumn]


def embedding_type(width: int) -> pa.DataType:
    """A row that failed has NaN, and not null, so that the column is a matrix to every reader."""
    return pa.list_(pa.field("element", pa.float32(), nullable=False), width)


def storable(text: str) -> str:
    """Parquet takes only valid Unicode, so a lone surrogate becomes a question mark."""
    return text.encode(errors="replace").decode()
