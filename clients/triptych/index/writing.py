"""A finished journal as a Parquet file."""

import json
from dataclasses import asdict
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from triptych.index.carrying import ColumnSurvey
from triptych.index.journal import Journal, Record
from triptych.index.layout import (
    EMBEDDING,
    FIRST_FIELDS,
    LAST_FIELDS,
    METADATA_KEY,
    Facts,
    embedding_type,
)


def write_index(file: BinaryIO, journal: Journal, survey: ColumnSurvey, facts: Facts) -> None:
    width = journal.width()
    schema = _table([], width, survey, facts).schema
    schema = schema.with_metadata({METADATA_KEY: json.dumps(asdict(facts))})
    # Vectors do not shrink, so packing them would only slow every search.
    packed = [name for name in schema.names if name != EMBEDDING]
    with pq.ParquetWriter(
        file,
        schema,
        compression=dict.fromkeys(packed, "zstd"),
        use_dictionary=packed,
        write_statistics=packed,
        write_page_checksum=True,
    ) as writer:
        for group in journal.groups():
            writer.write_table(_table(group, width, survey, facts))


def _table(
    group: list[tuple[Record, bytes | None]], width: int, survey: ColumnSurvey, facts: Facts
) -> pa.Table:
    records = [record for record, _ in group]
    arrays = {}
    for name, own_type in FIRST_FIELDS:
        arrays[name] = pa.array([getattr(record, name) for record in records], own_type)
    inputs = [record.columns for record in records]
    for column in facts.columns:
        arrays[column.stored_name] = survey.array(column.name, inputs)
    for name, own_type in LAST_FIELDS:
        arrays[name] = pa.array([getattr(record, name) for record in records], own_type)

    failed = np.full(width, np.nan, np.float32).tobytes()
    values = np.frombuffer(b"".join(vector or failed for _, vector in group), np.float32)
    arrays[EMBEDDING] = pa.FixedSizeListArray.from_arrays(values, type=embedding_type(width))
    return pa.table(arrays)
