"""Parquet files, a batch of rows at a time."""

import math
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from distrl.core.errors import InputError
from distrl.datasets.requirements import first_line, require_plausible, require_within_limits
from distrl.datasets.table.header import OTHER, Cells, Chunk, Naming, by_field

MAGIC = b"PAR1"
_CHUNK_VALUES = 1 << 19
_DELTAS = frozenset({"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"})


def parquet_chunks(file: BinaryIO, naming: Naming) -> Iterator[Chunk]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError("Parquet needs the parquet extra. Run `pip install pyarrow`.") from None
    try:
        # As a dictionary, text that many rows share can be measured before each row gets its copy.
        texts = _dictionary_columns(pyarrow.parquet.ParquetFile(file))
        table = pyarrow.parquet.ParquetFile(file, read_dictionary=texts)
        yield from _chunks(table, os.fstat(file.fileno()).st_size, naming)
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
        problem = first_line(error).rstrip(". ")
        raise InputError(f"it is not a whole Parquet file: {problem}. Export it again.") from None


def stored_values(table: Any) -> int:
    """Of all columns of a `ParquetFile`, as its footer says."""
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


def _chunks(table: Any, file_bytes: int, naming: Naming) -> Iterator[Chunk]:
    header, total, done = table.schema_arrow.names, table.metadata.num_rows, 0
    places = naming.locate(header)
    values = stored_values(table)
    require_within_limits(total, 0)
    require_plausible(expanded := 8 * values, file_bytes)
    size = max(1, _CHUNK_VALUES * total // max(1, values))
    if OTHER in places:  # only a plain value can mark an episode, and others may be slow to read
        places[OTHER] = [place for place in places[OTHER] if _is_plain(table.schema_arrow.types[place])]
    used = sorted({place for found in places.values() for place in found})
    for batch in table.iter_batches(size, columns=[header[place] for place in used], use_threads=False):
        require_plausible(expanded := expanded + (text := sum(map(_text_bytes, batch.columns))), file_bytes)
        require_within_limits(0, text)
        columns = {place: _cells(batch.column(header[place])) for place in used}
        rows, done = done + 1 + np.arange(len(batch)), done + len(batch)
        if len(batch):
            yield Chunk(rows, by_field(places, header, columns.__getitem__), done / max(total, done))


def _text_bytes(column: Any) -> int:
    from pyarrow import compute, types

    if not types.is_dictionary(column.type):
        return 0 if types.is_primitive(column.type) or types.is_nested(column.type) else int(column.nbytes)
    return compute.sum(compute.binary_length(column.dictionary).take(column.indices)).as_py() or 0


def _is_plain(kind: Any) -> bool:
    from pyarrow import types

    kind = kind.value_type if types.is_dictionary(kind) else kind
    return not (types.is_nested(kind) or types.is_temporal(kind) or types.is_binary(kind))


def _cells(column: Any) -> Cells:
    """Numbers and regular lists of them become one array. Anything else is left to be judged cell by cell."""
    from pyarrow import types

    column = column.dictionary_decode() if types.is_dictionary(column.type) else column
    values, shape = column, []
    lists = (types.is_list, types.is_large_list, types.is_fixed_size_list)
    while len(values) and not values.null_count and any(is_list(values.type) for is_list in lists):
        flat = values.flatten()
        shape.append(len(flat) // len(values))
        if not types.is_fixed_size_list(values.type) and (np.diff(values.offsets) != shape[-1]).any():
            break
        values = flat
    numbers = (types.is_integer, types.is_floating, types.is_boolean)
    is_regular = len(values) and not values.null_count and any(is_one(values.type) for is_one in numbers)
    cells: Cells = (
        values.to_numpy(zero_copy_only=False).reshape(len(column), math.prod(shape))
        if is_regular
        else column.to_pylist()
    )
    return cells
