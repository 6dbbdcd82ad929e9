"""Read Parquet and Arrow IPC files with pyarrow, a few rows at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from pretrax.data import records
from pretrax.data.records import Fragment, Record
from pretrax.data.settings import DataSettings

ARROW = (".arrow", ".arrows", ".feather")
_BATCH_ROWS = 64


def read_parquet(path: Path, settings: DataSettings, skipped: Counter[str]) -> Iterator[Fragment]:
    return _read_documents(parquet_records(path, settings.field), settings.field, skipped)


def read_arrow(path: Path, settings: DataSettings, skipped: Counter[str]) -> Iterator[Fragment]:
    return _read_documents(read_arrow_records(path, settings.field), settings.field, skipped)


def parquet_records(path: Path, field: str | None = None) -> Iterator[Record]:
    """Yield the rows of a Parquet file: all columns, or only the one that holds `field`."""
    from pyarrow import parquet

    with records.reading(path), xopen(path, "rb", threads=0) as file:
        # Without a buffer, a whole row group would be read at once.
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns = _select_columns(path, table.schema_arrow, field)
        batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        yield from _number_rows(path, batches)


def read_arrow_records(path: Path, field: str | None = None) -> Iterator[Record]:
    """Yield the rows of an Arrow file or stream: all columns, or only the one with `field`."""
    from pyarrow import ipc

    is_stream = not records.read_head(path).startswith(b"ARROW1")
    with records.reading(path), xopen(path, "rb", threads=0) as file:
        if is_stream:
            reader = batches = ipc.open_stream(file)
        else:
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        columns = _select_columns(path, reader.schema, field)
        slices = (
            batch.select(columns).slice(start, _BATCH_ROWS)
            for batch in batches
            for start in range(0, batch.num_rows, _BATCH_ROWS)
        )
        yield from _number_rows(path, slices)


def _select_columns(path: Path, schema: Any, field: str | None) -> list[str]:
    """Return the top-level column that holds `field`, or all of them if it is None."""
    if field is None:
        return schema.names
    columns = [item for column in schema for item in _list_leaves(column, column.name)]
    name = records.find_field(field, (leaf for leaf, _ in columns), str(path))
    return [dict(columns)[name]]


def _list_leaves(field: Any, column: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the outer/inner name of each leaf of an Arrow `field`, with its top-level `column`."""
    from pyarrow import types

    if not types.is_struct(field.type):
        yield prefix + field.name, column
        return
    for child in field.type:
        yield from _list_leaves(child, column, f"{prefix}{field.name}/")


def _number_rows(path: Path, batches: Iterable[Any]) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        yield f"{path}, row {number}", row


def _read_documents(
    rows: Iterable[Record], field: str, skipped: Counter[str]
) -> Iterator[Fragment]:
    for where, row in rows:
        yield records.document(records.get_field(row, field, where), where, skipped)
