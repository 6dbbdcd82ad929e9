"""Finding a table's header and delimiter, below any titles."""

import csv
import itertools
import locale
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from pretrax.data import records
from pretrax.errors import PretraxError

_LINES_TO_HEADER = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for one column, whose commas need no quotes
_LIKE_A_NAME = re.compile(r"[a-zA-Z][\w-]*|(\w{1,16}( \w{1,16})?)?")
_SENTENCE_END = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\u061f\u0964]\W*$")
_IDENTIFIER = re.compile(r"[^\W\d_]\w*(_\w+|\d)|[a-z]{2,3}-[A-Z][A-Za-z]{1,3}")
_COLUMN_WORDS = frozenset(
    """source target src tgt trg text sentence phrase input output id idx index label title summary
    article document abstract highlights question answer query prompt completion response reply
    reference translation translated original simple complex language lang description content
    unnamed chinese mandarin ukrainian persian vietnamese indonesian eng deu fra spa rus zho jpn
    """.split()  # noqa: SIM905
)
_LANGUAGES = frozenset(locale.locale_alias)
_MAX_NAME_WORDS = 8


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    titles: int
    """Lines with text above it."""


def _candidates(path: Path, encoding: str) -> list[Header]:
    """Each line near the top, as each delimiter would part it."""
    csv.field_size_limit(max(csv.field_size_limit(), records.LONGEST_RECORD))
    numbered = enumerate(records.lines(path, encoding), 1)
    top = itertools.islice((item for item in numbered if item[1].strip()), _LINES_TO_HEADER)
    candidates, titles = [], 0
    for number, line in top:
        for delimiter in _NO_DELIMITER + _DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            candidates.append(Header(number, delimiter, names, titles))
        titles += bool(line.strip(_DELIMITERS + " \n"))
    return candidates


def guess_header(path: Path, encoding: str) -> Header | None:
    """The first line of the table's shape. If that does not look like names, there is none."""
    rows = _find_table(path, encoding, _has_short_names)
    if not rows:
        return None
    return _create_header(rows, _has_short_names(_get_first_row(rows)))


def resolve_header(
    path: Path, encoding: str, has_header: bool | None, known_names: Collection[str] = ()
) -> Header | None:
    """Return the header of a table whose column names are not given, or None if it is empty.

    If `has_header` is None, the first row must be clearly a header or clearly data.
    `known_names` are names that its columns are likely to have.
    """

    def is_named(row: Header) -> bool:
        if has_header is not None or _has_short_names(row):
            return True
        return all(_is_column_name(cell, known_names) for cell in row.names if cell.strip())

    rows = _find_table(path, encoding, is_named)
    if not rows:
        return None
    first = _get_first_row(rows)
    if has_header is None:
        others = [row for row in rows if row is not first]
        if any(_differ_in_digits_only(first, row) for row in others):
            return _create_header(rows, has_header=False)
        matches = [_is_column_name(cell, known_names) for cell in first.names if cell.strip()]
        has_header = all(matches) or (sum(matches) >= 2 and _has_short_names(first))
        if not has_header and _could_be_header(first, others):
            raise PretraxError(
                f"{path}, line {first.line} could be a header or data: "
                f"{records.listed(first.names)}. Set data.header to True or False, or start the "
                "file with a header of usual names, such as source and target."
            )
    return _create_header(rows, has_header)


def number_columns(count: int) -> list[str]:
    return [f"#{number}" for number in range(1, count + 1)]


def _find_table(path: Path, encoding: str, is_named: Callable[[Header], bool]) -> list[Header]:
    """Return the lines near the top that have the table's delimiter and column count.

    Sentences hold commas by chance, so a shape counts only if nearly every line has it.
    """
    candidates = _candidates(path, encoding)
    lines = [each for each in candidates if each.delimiter == _NO_DELIMITER]
    shapes = defaultdict(list)
    for each in candidates:
        shapes[each.delimiter, len(each.names)].append(each)

    def is_table(rows: list[Header]) -> bool:
        if is_named(_get_first_row(rows)) or rows[0].delimiter == "\t":
            return 2 * len(rows) > len(lines) - rows[0].titles and len(rows) >= min(2, len(lines))
        return ".csv" in path.name.lower() and len(rows) == len(lines)

    tables = [rows for (_, columns), rows in shapes.items() if columns > 1 and is_table(rows)]
    return max(tables, key=lambda rows: (rows[0].delimiter == "\t", len(rows)), default=lines)


def _get_first_row(rows: list[Header]) -> Header:
    """Return the first row with several cells filled. A title fills only one."""
    return next((row for row in rows if sum(map(bool, row.names)) > 1), rows[0])


def _create_header(rows: list[Header], has_header: bool) -> Header:
    if has_header:
        return _get_first_row(rows)
    names = number_columns(len(rows[0].names))
    if len(names) > 2 and not any(row.names[-1] for row in rows):
        names[-1] = ""  # A delimiter at the end of every line adds no column.
    return rows[0]._replace(line=rows[0].line - 1, names=names)


def _has_short_names(row: Header) -> bool:
    return all(_LIKE_A_NAME.fullmatch(name.strip()) for name in row.names)


def _differ_in_digits_only(first: Header, second: Header) -> bool:
    texts = {"\t".join(row.names) for row in (first, second)}
    return len(texts) == 2 and len({re.sub(r"\d+", "0", text) for text in texts}) == 1


def _is_column_word(word: str) -> bool:
    """Return whether the lower-case `word` is usual in a header, or is a language or its code."""
    return word.removesuffix("s") in _COLUMN_WORDS or word in _COLUMN_WORDS or word in _LANGUAGES


def _is_column_name(cell: str, known_names: Collection[str]) -> bool:
    """Return whether `cell` is a name that data is very unlikely to equal."""
    cell = cell.strip()
    if any(records.is_field(name, cell) for name in known_names):
        return True
    if _IDENTIFIER.fullmatch(cell):
        return True
    words = re.findall(r"[^\W\d_]+", cell.lower())
    return bool(words) and all(map(_is_column_word, words)) and not _SENTENCE_END.search(cell)


def _could_be_header(first: Header, others: list[Header]) -> bool:
    """Return whether `first` is short or unlike `others`, and has no sentence or number."""

    def has_sentence(row: Header) -> bool:
        return any(_SENTENCE_END.search(cell) for cell in row.names)

    if _has_short_names(first):
        return not any(cell.strip().isdecimal() for cell in first.names)
    cells = [re.findall(r"\w+", cell.lower()) for cell in first.names]
    if any(len(words) > _MAX_NAME_WORDS or "".join(words).isdecimal() for words in cells):
        return False
    # Codes such as "it" and "de" are ordinary words too.
    mentions = [any(len(word) > 3 and _is_column_word(word) for word in words) for words in cells]
    if has_sentence(first):
        return all(mentions)
    return any(mentions) or 2 * sum(map(has_sentence, others)) > len(others)


def find_header(path: Path, encoding: str, fields: Sequence[str]) -> Header | None:
    """The line near the top that names the fields. Failing that, the likeliest, for the message."""
    candidates = _candidates(path, encoding)
    shapes = Counter((each.delimiter, len(each.names)) for each in candidates)
    lines = shapes[_NO_DELIMITER, 1]

    def likelihood(header: Header) -> tuple[int, bool, int, int]:
        named = sum(any(records.is_field(f, name) for name in header.names) for f in fields)
        has_columns = sum(map(bool, header.names)) > 1  # as a title has not
        if named == 1:  # as a row of one column has by chance, if its text holds a comma
            alike = shapes[header.delimiter, len(header.names)]
            has_columns &= alike > 1 and 2 * alike > lines - header.titles
        return min(named, 2), has_columns, -header.line, len(header.names)

    return max(candidates, key=likelihood, default=None)
