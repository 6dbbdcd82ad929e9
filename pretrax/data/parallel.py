"""Reading pairs of a source and a target, from two columns or from two aligned files."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from pretrax.data import records, tables
from pretrax.data.formats import check_format, resolve_format
from pretrax.data.headers import find_header, number_columns, resolve_header
from pretrax.data.readers import OBJECT_FORMATS, format_of, jsonl_records, read_objects
from pretrax.data.records import Record
from pretrax.data.settings import DataSettings
from pretrax.data.spool import SPOOL_SUFFIX
from pretrax.errors import PretraxError
from pretrax.terminal import console

Pair = tuple[str, str]
Files = Sequence[Sequence[Path]]
"""Those that each name of a source gave."""

TABLES = (".csv", ".tsv", *OBJECT_FORMATS)
_NUMBERING = re.compile(r"column_\d+|id|idx|index", re.IGNORECASE)
_TARGETS = ("target", "tgt", "trg", "summary", "output", "response", "reference")


def read_pairs(
    files: Files, settings: DataSettings, skipped: Counter[str], preferred: Pair | None = None
) -> Iterator[Pair]:
    """Wherever a table has both `preferred` columns, they are read, and in that order."""
    if _are_aligned(files, settings):
        pairs = (pair for a, b in zip(*files, strict=True) for pair in _aligned(a, b, settings))
    else:
        paths = (path for named in files for path in named)
        pairs = (pair for path in paths for pair in _in_columns(path, settings, preferred, skipped))
    for source, target in pairs:
        if source and target:
            yield source, target
        elif source or target:
            skipped["pairs with an empty side"] += 1


def columns_of(files: Files, settings: DataSettings, preferred: Pair | None = None) -> Pair | None:
    """The source's and the target's, in the first file. None if the files are aligned."""
    if _are_aligned(files, settings):
        return None
    first = next(_rows(files[0][0], settings, preferred), None)
    return first and _columns(first, settings, preferred)


def sources_in(
    path: Path, settings: DataSettings, trained: Pair | None
) -> tuple[list[str], list[str] | None]:
    """A file's texts to translate, and its references if it has any.

    Beside the `trained` source's column, only the target's or one called so holds references.
    """
    check_format(path, settings)
    if not is_table(path, settings):
        return list(lines_of(path, settings.encoding)), None
    if not (rows := list(_rows(path, settings, trained))):
        return [], None
    columns = _text_columns(rows[0][1])
    own = [name for role in trained or () for name in columns if records.is_field(role, name)]
    if trained and own and records.is_field(trained[0], own[0]) and settings.parallel is True:
        columns = [*own, *(name for name in columns if name.strip().lower() in _TARGETS)][:2]
    elif len(columns) > 1 or settings.parallel is not True:
        columns = list(_columns(rows[0], settings, trained))
    columns = list(dict.fromkeys(columns))
    console.print(f"{path}: translating {', against '.join(map(repr, columns))}.")
    sources, *references = (
        [_text(row, name, where) for where, row in rows] for name in columns or ["text"]
    )
    return sources, references[0] if references else None


def _text_columns(row: dict[str, Any]) -> list[str]:
    return [name for name in row if not _NUMBERING.fullmatch(name.strip())]


def lines_of(path: Path, encoding: str) -> Iterator[str]:
    if format_of(path) == SPOOL_SUFFIX:
        return (row["text"].strip() for _, row in jsonl_records(path, "utf-8"))
    # WMT's files have stray carriage returns inside lines, which would shift the alignment.
    newline = "\n" if b"\n" in records.read_head(path) else None
    return (line.replace("\r", " ").strip() for line in records.lines(path, encoding, newline))


def is_table(path: Path, settings: DataSettings) -> bool:
    """A file of no table's format is one if tabs part its first line."""
    extension = resolve_format(path, settings)
    if extension in (*TABLES, SPOOL_SUFFIX):
        return extension in TABLES
    return "\t" in next(filter(None, lines_of(path, settings.encoding)), "")


def _are_aligned(files: Files, settings: DataSettings) -> bool:
    paths = [path for named in files for path in named]
    plain = [path for path in paths if not is_table(path, settings)]
    two_sides = len(files) == 2 and len(files[0]) == len(files[1])
    if plain and (not two_sides or any(resolve_format(p, settings) in TABLES for p in paths)):
        raise PretraxError(
            f"{plain[0]} has no columns, so it holds no pairs. Name a table of two columns, or two "
            "aligned files with the source's first, as in \"['train.en', 'train.de']\"."
        )
    return bool(plain)


def _aligned(source: Path, target: Path, settings: DataSettings) -> Iterator[Pair]:
    both = zip_longest(*(lines_of(path, settings.encoding) for path in (source, target)))
    for number, (first, second) in enumerate(both, 1):
        if None in (first, second) and (first or second):
            longer, shorter = (source, target) if first else (target, source)
            raise PretraxError(
                f"{longer} has text on line {number:,}, after {shorter} has ended. Aligned files "
                "need a line each for every pair. Find the line that is missing or broken in two."
            )
        yield first, second


def _in_columns(
    path: Path, settings: DataSettings, preferred: Pair | None, skipped: Counter[str]
) -> Iterator[Pair]:
    columns = None
    for where, row in _rows(path, settings, preferred, skipped):
        columns = columns or _columns((where, row), settings, preferred)
        source, target = (_text(row, name, where) for name in columns)
        yield source, target


def _text(row: dict[str, Any], name: str, where: str) -> str:
    value = records.get_field(row, name, where, "parallel")
    if not isinstance(value, str | None):
        raise PretraxError(
            f"{where}: {name} is not text. Name two columns of text in data.parallel."
        )
    return (value or "").strip()


def _rows(
    path: Path, settings: DataSettings, preferred: Pair | None, skipped: Counter[str] | None = None
) -> Iterator[Record]:
    extension = resolve_format(path, settings)
    if extension in OBJECT_FORMATS:
        rows = read_objects(path, settings.encoding, extension, skipped)
    else:
        rows = _read_delimited(path, settings, preferred)
    named = settings.parallel if isinstance(settings.parallel, tuple) else ()
    is_nested = any("/" in name for name in named)
    for where, row in rows:
        if is_nested:
            yield where, records.flatten_fields(row)
        elif isinstance(row.get("translation"), dict):  # as the hub's datasets have it
            yield where, row["translation"]
        else:
            yield where, row


def _read_delimited(path: Path, settings: DataSettings, preferred: Pair | None) -> Iterator[Record]:
    named = settings.parallel if isinstance(settings.parallel, tuple) else ()
    is_numbered = all(name.startswith("#") for name in named)
    if is_numbered:
        header = resolve_header(path, settings.encoding, settings.header, preferred or ())
    else:
        header = find_header(path, settings.encoding, named)
    if header is None:
        return
    if named and is_numbered:
        header = header._replace(names=number_columns(len(header.names)))
    yield from tables.read_rows(path, settings.encoding, header, named)


def _columns(record: Record, settings: DataSettings, preferred: Pair | None) -> Pair:
    where, row = record
    wanted = settings.parallel if isinstance(settings.parallel, tuple) else None
    if preferred and all(any(records.is_field(p, name) for name in row) for p in preferred):
        wanted = wanted or preferred
    if wanted:
        names = [records.find_field(name, row, where, "parallel") for name in wanted]
    else:
        names = sorted(_text_columns(row), key=lambda name: name.strip().lower() in _TARGETS)
    if len(names) != 2:
        raise PretraxError(
            f"{where} has the columns {records.listed(names)}, and a pair needs two. Name the "
            "source's and the target's in data.parallel (to translate, in --columns), as in en,de."
        )
    return names[0], names[1]
