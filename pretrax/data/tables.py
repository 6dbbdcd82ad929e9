"""Readers of tables: CSV and TSV as spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pretrax.data import records
from pretrax.data.headers import Header, find_header, guess_header, number_columns, resolve_header
from pretrax.data.records import Fragment, Record
from pretrax.data.settings import DataSettings
from pretrax.errors import PretraxError
from pretrax.terminal import console


def read_delimited(path: Path, settings: DataSettings, skipped: Counter[str]) -> Iterator[Fragment]:
    is_numbered = re.fullmatch(r"#\d+", settings.field) is not None
    if is_numbered:
        header = resolve_header(path, settings.encoding, settings.header)
    else:
        header = find_header(path, settings.encoding, [settings.field])
    if header is None:
        return
    names = number_columns(len(header.names)) if is_numbered else header.names
    column = names.index(records.find_field(settings.field, names, f"{path}, line {header.line}"))
    for where, cells in _body(path, settings.encoding, header, column + 1, skipped):
        yield records.document(cells[column], where, skipped)


def delimited_records(
    path: Path, encoding: str, fields: Sequence[str], has_header: bool | None = None
) -> Iterator[Record]:
    """Whole rows. The header is the line that names the most of `fields`, if any are known.

    With `has_header=False`, every line of the table is a row, with columns #1, #2 and so on.
    """
    if has_header is not False and any(not field.startswith("#") for field in fields):
        header = find_header(path, encoding, fields)
    elif has_header is None:
        header = guess_header(path, encoding)
    else:
        header = resolve_header(path, encoding, has_header)
    if header is not None:
        yield from read_rows(path, encoding, header, fields)


def read_rows(
    path: Path, encoding: str, header: Header, fields: Sequence[str] = ()
) -> Iterator[Record]:
    """Yield the rows below `header`. No two of its columns may have the name of one of `fields`."""
    names: list[str] = []
    for number, name in enumerate(header.names, 1):
        if name in names and any(records.is_field(field, name) for field in fields):
            raise PretraxError(f"{path} has two columns called {name!r}. Rename one.")
        names.append(f"column_{number}" if name in names or not name.strip() else name)
    if header.titles:
        console.print(f"{path}: the {header.titles} lines above its table are skipped.")
    for where, cells in _body(path, encoding, header, 1, Counter()):
        triples = zip(
            header.names, names, itertools.chain(cells, itertools.repeat("")), strict=False
        )
        yield where, {name: cell for given, name, cell in triples if given.strip() or cell}


def _body(
    path: Path, encoding: str, header: Header, fewest_cells: int, skipped: Counter[str]
) -> Iterator[tuple[str, list[str]]]:
    """Spreadsheets may leave out empty cells at a row's end. A table without quotes may not."""
    skipped["title and repeated header rows"] += header.titles
    quoted = header.delimiter in ",;" or _is_quoted(path, encoding, header)
    fewest_cells = fewest_cells if quoted else len(header.names)
    for where, cells in _rows(path, encoding, header, quoted):
        if len(cells) < fewest_cells or "".join(cells[len(header.names) :]).strip():
            raise PretraxError(
                f"{where} has {len(cells)} cells, but the header has {len(header.names)}. "
                f"Put text that holds {header.delimiter!r} or a line break in double quotes."
            )
        if cells == header.names and len(cells) > 1:
            skipped["title and repeated header rows"] += 1
        else:
            yield where, cells


def _is_quoted(path: Path, encoding: str, header: Header) -> bool:
    """Spreadsheets quote the cells of any table, but other programs often do so only in CSV."""

    def widths(quoted: bool) -> Counter[int]:
        return Counter(len(cells) for _, cells in _rows(path, encoding, header, quoted))

    try:
        with_quotes, without = widths(quoted=True), widths(quoted=False)
    except PretraxError:
        return False
    if len(header.names) > 1 and without.keys() == {len(header.names)} and with_quotes != without:
        raise PretraxError(
            f"{path} has {with_quotes.total():,} rows if its double quotes enclose cells, and "
            f"{without.total():,} if they are text. Save it as CSV or JSONL, which leave no doubt."
        )
    return True


def _rows(
    path: Path, encoding: str, header: Header, quoted: bool
) -> Iterator[tuple[str, list[str]]]:
    """The rows below the header that are not blank, each with the place where it starts."""
    reader = csv.reader(
        itertools.islice(records.lines(path, encoding), header.line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    where = f"{path}, line {header.line + 1}"
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield where, cells
            where = f"{path}, line {header.line + reader.line_num + 1}"
    except csv.Error:
        raise PretraxError(
            f"{where} has a double quote that does not enclose a whole cell. "
            'Quote the cell, and write each quote inside it twice ("").'
        ) from None
