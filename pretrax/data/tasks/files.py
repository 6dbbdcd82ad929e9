"""Reading the rows of one split of a task."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pretrax.data.records import Record
from pretrax.data.settings import DataSettings
from pretrax.data.tasks.cells import Cells, check_commas, is_blank
from pretrax.data.tasks.columns import USES, Columns, Kind
from pretrax.data.tasks.directories import list_shards
from pretrax.data.tasks.directories import split_files as split_files
from pretrax.data.tasks.formats import read_file
from pretrax.data.tasks.items import Item, item_of
from pretrax.data.tasks.options import DEFAULT_OPTIONS, TaskOptions
from pretrax.errors import PretraxError

MOST_ROWS = 5_000_000
"""A task is held in memory."""


def read_records(
    path: Path,
    columns: Columns,
    encoding: str,
    options: TaskOptions = DEFAULT_OPTIONS,
    allow_word_lists: bool = False,
) -> list[Record]:
    """Return the rows of every shard of `path` that are not blank."""
    encoding = DataSettings.parse("data", {"encoding": encoding}).encoding
    kept = []
    for shard in list_shards(path):
        for record in read_file(shard, columns, encoding, options, allow_word_lists):
            if not all(map(is_blank, record[1].values())):
                kept.append(record)
            if len(kept) > MOST_ROWS:
                raise PretraxError(f"{path} has more than {MOST_ROWS:,} rows. Split it.")
    if not kept:
        raise PretraxError(f"{path} has no rows. A table needs a header, and rows below it.")
    return kept


def read_texts(
    path: Path, columns: Columns, encoding: str, options: TaskOptions = DEFAULT_OPTIONS
) -> list[str]:
    rows = read_cells(read_records(path, columns, encoding, options), columns)
    return [row.text("text") for row in rows]


def is_parallel(
    path: Path, named: Mapping[str, str], encoding: str, options: TaskOptions = DEFAULT_OPTIONS
) -> bool:
    """For an encoder-decoder: whether its columns are a prompt's and a response's, or no task's."""
    if named:
        return False
    try:
        first = read_records(path, Columns(), encoding, options, allow_word_lists=True)[0]
        return Columns().kind(first) == "responses"
    except PretraxError:
        return path.exists() or "*" in path.name


def read_cells(rows: Sequence[Record], columns: Columns) -> list[Cells]:
    return [Cells(row[0], columns.values(row)) for row in rows]


def items_of(rows: Sequence[Cells], kind: Kind, labelled: bool) -> list[Item]:
    if labelled and "score" in USES[kind]:
        check_commas(rows, "score")
    return [item_of(row, kind, labelled) for row in rows]
