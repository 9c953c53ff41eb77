"""From a table's file to its episodes."""

import io
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from distrl.core.errors import InputError
from distrl.datasets.episodes import Episodes
from distrl.datasets.table import parquet
from distrl.datasets.table.borders import mark_episodes
from distrl.datasets.table.delimited import csv_chunks
from distrl.datasets.table.header import Chunk, Naming
from distrl.datasets.table.json_lines import is_json, json_chunks
from distrl.datasets.table.ordering import assemble
from distrl.datasets.table.steps import Steps
from distrl.datasets.table.text import open_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_table(
    path: Path, columns: Mapping[str, str], skip_unfinished: bool, advance: Callable[[float], None]
) -> Episodes:
    """`columns` maps our names to the file's. `advance` is told the share of the file that has been read."""
    naming, steps = Naming(columns), Steps()
    try:
        if path.exists() and not path.is_file():
            raise InputError("it is not a file. Name one CSV, JSON-lines or Parquet file.")
        with path.open("rb") as file:
            for chunk in _chunks(file, path, naming):
                steps.add(chunk)
                advance(chunk.share)
        table = steps.arrays()
        ids = mark_episodes(table, list(steps.ids), steps.others, naming)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: a value is too deeply nested. Remove its column.") from None
    except (OSError, EOFError, zlib.error) as error:
        problem = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {path}: {problem}. Check the path, and that the file is whole."
        ) from None
    advance(1.0)
    return replace(assemble(str(path), ids, table, skip_unfinished), keys=steps.keys())


def _chunks(file: io.BufferedReader, path: Path, naming: Naming) -> Iterator[Chunk]:
    if file.peek(len(parquet.MAGIC)).startswith(parquet.MAGIC):
        yield from parquet.parquet_chunks(file, naming)
        return
    size = os.fstat(file.fileno()).st_size

    def share() -> float:
        return min(1.0, file.tell() / max(1, size))

    text, head = open_text(file)
    with text:
        if is_json(head) or (path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES) and "{" in head):
            yield from json_chunks(text, naming, share)
        else:
            yield from csv_chunks(text, naming, share, str(path))
