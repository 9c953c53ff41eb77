"""Reads a Parquet file a batch of rows at a time, and measures each before it is expanded."""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distrl.core.errors import InputError
from distrl.datasets.guards import first_line, require_plausible, require_within_limits
from distrl.datasets.table.columns import OTHER, ColumnNames, TableBatch, by_field

_BATCH_VALUES = 1 << 19
_DELTAS = frozenset({"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"})


def parquet_batches(file: BinaryIO, names: ColumnNames) -> Iterator[tuple[TableBatch, float]]:
    """Each with the share of the rows that have been read."""
    try:
        yield from _batches(file, names)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
        problem = first_line(error).rstrip(". ")
        raise InputError(f"it is not a whole Parquet file: {problem}. Export it again.") from None


def _batches(file: BinaryIO, names: ColumnNames) -> Iterator[tuple[TableBatch, float]]:
    # As a dictionary, text that many rows share can be measured before each row gets its copy.
    table = pq.ParquetFile(file, read_dictionary=_dictionary_columns(pq.ParquetFile(file)))
    header, total, values = table.schema_arrow.names, table.metadata.num_rows, stored_values(table)
    positions = names.locate(header)
    if OTHER in positions:  # only a plain value can mark an episode, and others may be slow to read
        positions[OTHER] = [index for index in positions[OTHER] if _is_plain(table.schema_arrow.types[index])]
    used = sorted({index for found in positions.values() for index in found})
    file_bytes, expanded, done = os.fstat(file.fileno()).st_size, 8 * values, 0
    require_within_limits(total, 0)
    require_plausible(expanded, file_bytes)
    size = max(1, _BATCH_VALUES * total // max(1, values))
    for batch in table.iter_batches(size, columns=[header[index] for index in used], use_threads=False):
        text_bytes = sum(map(_text_bytes, batch.columns))
        require_plausible(expanded := expanded + text_bytes, file_bytes)
        require_within_limits(0, text_bytes)
        columns = {index: _decoded(batch.column(header[index])) for index in used}
        rows, done = done + 1 + np.arange(len(batch)), done + len(batch)
        if len(batch):
            yield by_field(positions, header, rows, columns.__getitem__), done / max(total, done)


def stored_values(table: Any) -> int:
    """How many values a `ParquetFile` holds, as its footer says."""
    return sum(column.num_values for column in _column_chunks(table))


def _dictionary_columns(table: Any) -> list[str]:
    """The columns of text that pyarrow can read as a dictionary."""
    deltas = {one.path_in_schema for one in _column_chunks(table) if _DELTAS.intersection(one.encodings)}
    texts = (column.path for column in table.schema if column.physical_type == "BYTE_ARRAY")
    return [path for path in texts if "." not in path and path not in deltas]


def _column_chunks(table: Any) -> Iterator[Any]:
    for group in range(table.num_row_groups):
        # This reads no row. It raises for a damaged footer, over which `column` would abort the process.
        next(table.reader.iter_batches(0, [group], use_threads=False), None)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    return (group.column(i) for group in groups for i in range(group.num_columns))


def _text_bytes(column: Any) -> int:
    if pa.types.is_dictionary(column.type):
        return pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
    return 0 if pa.types.is_primitive(column.type) or pa.types.is_nested(column.type) else int(column.nbytes)


def _is_plain(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return not (pa.types.is_nested(kind) or pa.types.is_temporal(kind) or pa.types.is_binary(kind))


def _decoded(column: Any) -> Any:
    column.validate(full=True)  # such as that its text is UTF-8
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
