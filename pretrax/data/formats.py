"""Decide a file's format from its extension or `data.format`, and check what is read as prose."""

import re
from pathlib import Path

from pretrax.data import records
from pretrax.data.file_types import format_of
from pretrax.data.readers import READERS
from pretrax.data.settings import DataSettings
from pretrax.errors import PretraxError

RECORD_FORMATS = frozenset(READERS) - {".txt"}

_STRIP_MARKUP = "Extract its text first"
_STRUCTURED_TEXT = (
    (
        r"""\{\s*["'][^"'\n]*["']\s*:""",
        "JSON objects",
        "Set data.format=jsonl",
    ),
    (r'\[\s*\{\s*"|\[\s*"(\\.|[^"\\\n])*"\s*,\s*"', "a JSON array", "Set data.format=json"),
    (r"<(!doctype html|html)[\s>]", "HTML", _STRIP_MARKUP),
    (r"<(\?xml|mediawiki|docs?|tmx|srcset|refset)[\s>]", "XML", _STRIP_MARKUP),
    (r"WARC/\d\.\d\s", "WARC records", _STRIP_MARKUP),
    (r"-DOCSTART- |# (newdoc|sent_id|global\.columns)\b", "CoNLL annotations", _STRIP_MARKUP),
)
"""The pattern at the start of a file, what the file then holds, and the remedy."""


def resolve_format(path: Path, settings: DataSettings) -> str:
    """Return the extension that selects the reader. One that is not in `READERS` means text."""
    extension = format_of(path)
    if extension in RECORD_FORMATS or settings.format in (None, "text"):
        return extension
    return f".{settings.format}"


def check_format(path: Path, settings: DataSettings) -> None:
    """Raise if `path` would be read as prose, but holds binary data, records or markup."""
    if resolve_format(path, settings) in RECORD_FORMATS:
        return
    head = records.read_head(path)
    records.refuse_binary(path, head, settings.encoding)
    if settings.format == "text":
        return
    start = head.decode(settings.encoding, "replace").lstrip("\ufeff").lstrip()
    if found := _find_structure(start, settings):
        content, remedy = found
        raise PretraxError(
            f"{path} holds {content}, not prose. {remedy}, or set data.format=text to read it "
            "verbatim. A file with the extension of its format needs no setting."
        )


def _find_structure(start: str, settings: DataSettings) -> tuple[str, str] | None:
    """Return the structured content that begins with `start`, and the remedy."""
    for pattern, content, remedy in _STRUCTURED_TEXT:
        if re.match(pattern, start, re.IGNORECASE):
            return content, remedy
    if settings.parallel:  # Pairs in text files are read as a table anyway.
        return None
    first_line = next(iter(start.splitlines()), "")
    for delimiter, name in (("\t", "tsv"), (",", "csv"), (";", "csv")):
        cells = [cell.strip('"') for cell in first_line.split(delimiter)]
        is_header = len(cells) > 1 and all(re.fullmatch(r"[\w.-]*", cell) for cell in cells)
        if is_header and any(records.is_field(settings.field, cell) for cell in cells):
            return f"a table with the column {settings.field!r}", f"Set data.format={name}"
    return None
