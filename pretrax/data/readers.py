"""Which reader a file gets, and the readers of plain text and JSON."""

import contextlib
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pydantic_core

from pretrax.data import columnar, records, tables
from pretrax.data.file_types import format_of as format_of
from pretrax.data.records import Fragment, Record
from pretrax.data.settings import DataSettings
from pretrax.data.spool import SPOOL_SUFFIX
from pretrax.errors import PretraxError
from pretrax.terminal import console

Reader = Callable[[Path, DataSettings, Counter[str]], Iterator[Fragment]]
"""Yields a file's text, and counts by kind what it skips."""

JSON_LINES = (".jsonl", ".ndjson", ".json")
OBJECT_FORMATS = (*JSON_LINES, ".parquet", *columnar.ARROW)
"""The extensions of files whose records name their own fields."""
REPAIRED_SURROGATES = "unpaired surrogates"
_SURROGATE = re.compile("[\ud800-\udfff]")
_TEXT_CHUNK = 1 << 20


def read_text(path: Path, settings: DataSettings, skipped: Counter[str]) -> Iterator[Fragment]:
    blank_line = blank_file = True
    for part in records.line_parts(path, settings.encoding, _TEXT_CHUNK):
        blank_line = blank_line and part.isspace()
        blank_file = blank_file and blank_line
        ends_line = part[-1] == "\n"
        ends = settings.document == "line" or (settings.document == "block" and blank_line)
        yield part, ends_line and ends
        blank_line = blank_line or ends_line
    if blank_file:
        skipped["empty documents"] += 1
    yield "", True


def read_jsonl(path: Path, settings: DataSettings, skipped: Counter[str]) -> Iterator[Fragment]:
    for where, row in jsonl_records(path, settings.encoding, settings.field, skipped):
        yield records.document(records.get_field(row, settings.field, where), where, skipped)


def jsonl_records(
    path: Path, encoding: str, example_field: str = "text", skipped: Counter[str] | None = None
) -> Iterator[Record]:
    """Yield the objects of JSON Lines, of a JSON array, or the one object that a file holds.

    Unpaired surrogates become U+FFFD. They are counted in `skipped`, or else in a printed note.
    """
    counts: Counter[str] = Counter() if skipped is None else skipped
    remedy = f'Each record must be an object, as in {{"{example_field}": "..."}}.'
    for where, row in _read_json_values(path, encoding, counts):
        if not isinstance(row, dict):
            raise PretraxError(f"{where} is not a JSON object. {remedy}")
        yield where, row
    if skipped is None and counts:
        console.print(f"{path}: {counts.total():,} {REPAIRED_SURROGATES} were replaced by U+FFFD.")


def _read_json_values(path: Path, encoding: str, counts: Counter[str]) -> Iterator[tuple[str, Any]]:
    is_first = True
    for number, line in enumerate(records.lines(path, encoding), 1):
        # Files joined with cat keep their byte-order marks.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        if is_first and (line.startswith("[") or line.endswith(("{", "[", ","))):
            yield from _read_json_document(path, encoding, counts)
            return
        is_first = False
        yield f"{path}, line {number}", _parse_json(line, path, number, counts)


def _read_json_document(
    path: Path, encoding: str, counts: Counter[str]
) -> Iterator[tuple[str, Any]]:
    """Yield the items of a file that is one JSON array, or else its one value."""
    text = io.StringIO()
    for part in records.line_parts(path, encoding, _TEXT_CHUNK):
        text.write(part)
        if text.tell() > records.LONGEST_RECORD:
            raise PretraxError(
                f"{path} is one JSON value of over {records.LONGEST_RECORD:,} characters. "
                "Convert it to JSON Lines, which may be of any size."
            )
    value = _parse_json(text.getvalue(), path, 1, counts)
    if not isinstance(value, list):
        yield str(path), value
        return
    for number, item in enumerate(value, 1):
        yield f"{path}, item {number}", item


def _parse_json(text: str, path: Path, first_line: int, counts: Counter[str]) -> Any:
    """Parse `text`, which starts on line `first_line` of `path`, and repair its surrogates."""
    with contextlib.suppress(ValueError):
        return pydantic_core.from_json(text)
    # The standard library's parser is slower, but accepts an unpaired surrogate's escape.
    try:
        unescaped = json.dumps(json.loads(text), ensure_ascii=False)
        repaired, count = _SURROGATE.subn("\ufffd", unescaped)
        value = pydantic_core.from_json(repaired)
    except json.JSONDecodeError as error:
        raise PretraxError(
            f"{path}, line {first_line + error.lineno - 1} is not valid JSON: {error.msg} (column "
            f"{error.colno}). The file must hold one object on each line, or one array of objects."
        ) from None
    except (ValueError, RecursionError) as error:
        raise PretraxError(f"{path}, line {first_line} is not valid JSON: {error}.") from None
    counts[REPAIRED_SURROGATES] += count
    return value


def read_objects(
    path: Path, encoding: str, extension: str | None = None, skipped: Counter[str] | None = None
) -> Iterator[Record]:
    """Yield the whole records of a file in one of `OBJECT_FORMATS`: `extension`, or its own."""
    extension = extension or format_of(path)
    if extension == ".parquet":
        return columnar.parquet_records(path)
    if extension in columnar.ARROW:
        return columnar.read_arrow_records(path)
    return jsonl_records(path, encoding, skipped=skipped)


def read_spool(path: Path, settings: DataSettings, skipped: Counter[str]) -> Iterator[Fragment]:
    """The user's field and encoding are meant for their own files."""
    return read_jsonl(path, DataSettings(), skipped)


READERS: dict[str, Reader] = {
    ".txt": read_text,
    **dict.fromkeys(JSON_LINES, read_jsonl),
    ".csv": tables.read_delimited,
    ".tsv": tables.read_delimited,
    ".parquet": columnar.read_parquet,
    **dict.fromkeys(columnar.ARROW, columnar.read_arrow),
    SPOOL_SUFFIX: read_spool,
}
