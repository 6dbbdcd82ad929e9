"""What the readers of all formats share: lines of a file, and the text field of a record."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xopen import xopen

from pretrax.data.file_types import describe_binary
from pretrax.errors import PretraxError

Fragment = tuple[str, bool]
"""Some text, and whether its document ends with it."""

Record = tuple[str, dict[str, Any]]
"""Where a row stands, and its fields."""

JOINERS = r"[\s_-]"
LONGEST_RECORD = 100_000_000
"""In characters. A record is parsed whole; a text file has no such limit."""
_HEAD_BYTES = 4096


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PretraxError, MemoryError:
        raise
    except Exception as error:  # each decompressor and file format has error types of its own
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise PretraxError(f"Cannot read {path}: {reason}. Mend or replace the file.") from error


def read_head(path: Path) -> bytes:
    """Return the first bytes of `path`, decompressed."""
    with reading(path), xopen(path, "rb", threads=0) as file:
        return file.read(_HEAD_BYTES)


def refuse_binary(path: Path, head: bytes, encoding: str) -> None:
    """Raise an error that names the file's type if `head`, its first bytes, is not text."""
    if description := describe_binary(path, head, encoding):
        raise PretraxError(f"{path} is {description}") from None


def line_parts(path: Path, encoding: str, limit: int, newline: str | None = None) -> Iterator[str]:
    """Lines of any ending, as ending in \\n. One over `limit` characters comes in parts.

    With `newline`, only that ends a line.
    """
    number = 1
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    with (
        reading(path),
        xopen(
            path, "rt", encoding=codec, errors="surrogateescape", newline=newline, threads=0
        ) as file,
    ):
        try:
            while part := file.readline(limit):
                if not part.isascii():
                    part.encode()  # fails on an escaped byte, and here we know its line
                if number == 1 and "\0" in part[:4]:
                    raise UnicodeError  # NUL is valid UTF-8, but no text starts with it
                yield part
                number += part[-1] == "\n"
        except UnicodeError:
            refuse_binary(path, read_head(path), encoding)
            raise PretraxError(
                f"{path}, line {number} is not {encoding} text. Give its encoding as data.encoding "
                "(for a task, as --encoding), such as utf-16, cp1252, cp1251 or gb18030."
            ) from None


def lines(path: Path, encoding: str, newline: str | None = None) -> Iterator[str]:
    for number, line in enumerate(line_parts(path, encoding, LONGEST_RECORD + 1, newline), 1):
        if len(line) > LONGEST_RECORD:
            raise PretraxError(
                f"{path}, line {number} is longer than {LONGEST_RECORD:,} characters. "
                "Split the record, or save its text as a .txt file, which may be of any size."
            )
        yield line


@functools.lru_cache(1024)  # it is asked about each field of each record
def is_field(field: str, name: str) -> bool:
    """So that a header may say Text A for text_a, or Sentence 1 for sentence1."""
    return re.sub(JOINERS, "", name).casefold() == re.sub(JOINERS, "", field).casefold()


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(repr(name[:40]) for name in names[:20]) + ", ..." * (len(names) > 20)


def find_field(field: str, names: Iterable[str], where: str, setting: str = "field") -> str:
    """The one name that is `field`: exactly, or else letter case and outer spaces aside."""
    names = list(names)
    alike = [n for n in names if n == field] or [n for n in names if is_field(field, n)]
    if len(alike) > 1:
        raise PretraxError(f"{where} has {len(alike)} fields called {field!r}. Rename all but one.")
    if not alike:
        found = listed(names) or "none"
        raise PretraxError(
            f"{where} has no field {field!r}. Set data.{setting} to one that it has: {found}."
        )
    return alike[0]


def flatten_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return `row` with the fields of nested objects under names of the form outer/inner."""
    fields: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, dict) and value:
            fields |= {f"{name}/{inner}": leaf for inner, leaf in flatten_fields(value).items()}
        else:
            fields[name] = value
    return fields


def get_field(row: Mapping[str, Any], field: str, where: str, setting: str = "field") -> Any:
    """Return the value of `field`, which may be outer/inner. It is None inside a null object."""
    if field in row and not isinstance(row[field], dict):
        return row[field]
    fields = flatten_fields(row)
    if any(value is None and field.startswith(f"{name}/") for name, value in fields.items()):
        return None
    return fields[find_field(field, fields, where, setting)]


def document(value: Any, where: str, skipped: Counter[str]) -> Fragment:
    """A field's value as a whole document."""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeError:
            raise PretraxError(
                f"{where} is not UTF-8 text. Mend it, or set data.field to a field of text."
            ) from None
    if not isinstance(value, str | None):
        raise PretraxError(
            f"{where}: the field is of type {type(value).__name__}, not text. "
            "Set data.field to one that holds a string."
        )
    if not value or value.isspace():
        skipped["empty documents"] += 1
    return value or "", True
