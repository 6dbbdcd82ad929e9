"""Which reader a task file gets: from --format, from its suffix, or from a layout's signature."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from pretrax.data import columnar, tables
from pretrax.data.readers import JSON_LINES, format_of, jsonl_records
from pretrax.data.records import Record, listed
from pretrax.data.tasks import layouts, tag_names
from pretrax.data.tasks.columns import USES, Columns
from pretrax.data.tasks.options import TaskOptions
from pretrax.errors import PretraxError, suggest

SUFFIX_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    **dict.fromkeys(JSON_LINES, "jsonl"),
    ".parquet": "parquet",
    **dict.fromkeys(columnar.ARROW, "arrow"),
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio"), "conll"),
    ".conllu": "conllu",
}
TABLE_FORMATS = ("csv", "tsv")
SAMPLE_LINES = 200
HEADER_LINES = 20

_COLA_LINE = re.compile(r"[\w-]+\t[01]\t[*?]*\t[^\t]+")
_ENTITY_TAG = re.compile(r"O|[BIESLU](-\S+)?")
_JSON_START = re.compile(r'\[?\s*\{\s*"')


def read_file(
    path: Path, columns: Columns, encoding: str, options: TaskOptions, allow_word_lists: bool
) -> Iterator[Record]:
    """Yield the rows of `path`. Without `allow_word_lists`, a list of words is lines of text."""
    name = options.format or _identify_format(path, columns, encoding, allow_word_lists)
    if name in TABLE_FORMATS:
        return _read_table(path, encoding, columns, options.header)
    if name not in READERS:
        raise PretraxError(f"{name} is not a task format. {suggest(name, FORMATS)}")
    return READERS[name](path, encoding, columns)


def _identify_format(path: Path, columns: Columns, encoding: str, allow_word_lists: bool) -> str:
    suffix = format_of(path)
    suffix_format = SUFFIX_FORMATS.get(suffix)
    if suffix_format not in (None, "conll", *TABLE_FORMATS):
        return str(suffix_format)
    sample = [line for _, line in islice(layouts.read_lines(path, encoding), SAMPLE_LINES)]
    lines = [line for line in sample if line.strip()]
    if _is_conllu(lines):
        return "conllu"
    if suffix_format == "conll" or (suffix != ".csv" and _is_conll(sample, columns)):
        return "conll"
    if any(columns.count_names(line.split("\t")) > 1 for line in lines[:HEADER_LINES]):
        return "tsv"
    if lines and all(map(_COLA_LINE.fullmatch, lines)) and suffix_format:
        return "cola"
    if allow_word_lists:
        lines = [line.strip() for line in lines if not layouts.is_comment(line)]
        if lines and lines[0].startswith(": "):
            return "analogies"
        if lines and not columns.named and all(map(layouts.WORD_PAIR.fullmatch, lines)):
            return "word_pairs"
    if suffix_format:
        return suffix_format
    if columns.has_named_numbers():
        return "tsv"
    if suffix == ".txt" and not (lines and _JSON_START.match(lines[0])):
        return "text"
    raise PretraxError(
        f"The format of {path} does not follow from its name. Give it with --format, "
        f"or rename the file. The formats are {', '.join(FORMATS)}."
    )


def _is_conllu(lines: Sequence[str]) -> bool:
    words = [line.split("\t") for line in lines if not line.startswith("#")]
    has_fields = all(len(cells) == len(layouts.CONLLU_FIELDS) for cells in words)
    return bool(words) and has_fields and any(line.startswith("# sent_id") for line in lines)


def _is_conll(sample: Sequence[str], columns: Columns) -> bool:
    """Return whether `sample` has -DOCSTART-, or sentences whose every line ends in an IOB tag."""
    lines = [line for line in sample if line.strip() and not layouts.is_conll_comment(line)]
    if lines and lines[0].startswith(layouts.DOCUMENT_START):
        return True
    if not columns.named.keys() <= USES["tagging"]:
        return False
    words = list(map(layouts.split_conll_line, lines))
    if len(set(map(len, words))) != 1 or len(words[0]) < 2 or columns.count_names(words[0]) > 1:
        return False
    if "tags" in columns.numbers:  # In a table, a cell would have a whole sentence.
        return not any(" " in cell for cells in words for cell in cells)
    tags = {cells[-1] for cells in words}
    has_entities = "O" in tags or any("-" in tag for tag in tags)
    return has_entities and all(map(_ENTITY_TAG.fullmatch, tags))


def _read_table(
    path: Path, encoding: str, columns: Columns, has_header: bool | None
) -> Iterator[Record]:
    if not (columns.numbers or has_header is False):
        return tables.delimited_records(path, encoding, columns.expected())
    rows = tables.delimited_records(path, encoding, (), has_header=False)
    first = next(rows, None)
    if first is None:
        return iter(())
    cells = list(first[1].values())
    if has_header is not False:
        if columns.are_names_in(cells):
            return tables.delimited_records(path, encoding, columns.expected())
        # Numbers do not apply to another layout: a new file for `predict`, or CoLA's test file.
        are_in_range = first[1].keys() >= set(columns.numbers.values())
        if columns.count_names(cells) and not (are_in_range and columns.has_named_numbers()):
            return tables.delimited_records(path, encoding, columns.header_names)
    if has_header is None:
        body = list(rows)
        has_header = _is_header(first, body, columns)
        rows = iter(body)
    if not has_header:
        return chain([first], rows)
    names = columns.rename_numbered(cells)
    return ((where, dict(zip(names, row.values(), strict=True))) for where, row in rows)


def _is_header(first: Record, body: Sequence[Record], columns: Columns) -> bool:
    """Return whether `first` is a header. It is data if its target is like those of `body`."""
    where, row = first
    values = columns.values(first)
    role = next((role for role in ("label", "score", "answer") if role in values), None)
    if role:
        target = values[role].strip()
        is_number = re.fullmatch(r"[-+]?[\d.,]*", target)
        if is_number or any(columns.values(other)[role].strip() == target for other in body):
            return False
    has_names = columns.count_names(list(row.values())) > 0
    if role and not has_names:
        raise PretraxError(
            f"{where} could be a header or data: {listed(row.values())}. "
            "Add --header or --no-header."
        )
    return has_names


def _read_cola(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    """Yield the rows of CoLA, which has no header and does not quote its sentences."""
    names = columns.rename_numbered(["source", "label", "notation", "sentence"])
    for where, line in layouts.read_lines(path, encoding):
        if not line.strip():
            continue
        cells = line.split("\t")
        if len(cells) != len(names):
            raise PretraxError(
                f"{where} has {len(cells)} cells, and the lines above it have {len(names)}. "
                "Correct the line."
            )
        yield where, dict(zip(names, cells, strict=True))


def _read_json(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    return layouts.flatten_questions(jsonl_records(path, encoding), columns)


def _read_parquet(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    rows = columnar.parquet_records(path)
    return tag_names.decode_tag_ids(rows, path, tag_names.read_parquet_schema)


def _read_arrow(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    rows = columnar.read_arrow_records(path)
    return tag_names.decode_tag_ids(rows, path, tag_names.read_arrow_schema)


def _read_text(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    return ((where, {"text": line}) for where, line in layouts.read_lines(path, encoding))


READERS: dict[str, Callable[[Path, str, Columns], Iterator[Record]]] = {
    "jsonl": _read_json,
    "json": _read_json,
    "parquet": _read_parquet,
    "arrow": _read_arrow,
    "conll": layouts.read_conll,
    "conllu": layouts.read_conllu,
    "cola": _read_cola,
    "word_pairs": layouts.read_word_pairs,
    "analogies": layouts.read_analogies,
    "text": _read_text,
}
FORMATS = (*TABLE_FORMATS, *READERS)
