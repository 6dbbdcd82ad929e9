"""Readers of the layouts that datasets are published in: CoNLL, SQuAD and lists of words."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pretrax.data import records
from pretrax.data.records import Record
from pretrax.data.tasks.columns import WORDS, Columns
from pretrax.errors import PretraxError

DOCUMENT_START = "-DOCSTART-"
CONLLU_FIELDS = (
    *("word_id", "tokens", "lemma", "upos", "xpos"),
    *("feats", "head", "deprel", "deps", "misc"),
)
WORD_PAIR = re.compile(
    r"([^\s,;]+)(\t|[,;] ?| +)([^\s,;]+)(?:\t|[,;] ?| +)(-?\d+(?:[.,]\d+)?)((?:\t[\d.]*)*)"
)
"""Two words and a score, which individual ratings may follow."""

type Line = tuple[str, str]
"""A line's location, and its text without the line break."""


def read_lines(path: Path, encoding: str) -> Iterator[Line]:
    for number, line in enumerate(records.lines(path, encoding), 1):
        yield f"{path}, line {number}", line.rstrip("\n")


def is_comment(line: str) -> bool:
    """Return whether `line` is a comment in a list of words."""
    return line.startswith(("# ", "//")) or line.strip() == "#"


def split_conll_line(line: str) -> list[str]:
    """Return the cells of `line`. A word may hold a space only if tabs separate the cells."""
    line = line.strip(" \t")
    return line.split("\t") if "\t" in line else re.split(" +", line)


def is_conll_comment(line: str) -> bool:
    return line.startswith("# ") and "=" in line


def read_conll(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    """Yield each sentence. Its first column has the tokens, and its last the tags."""
    column_count = 0
    for sentence in _read_sentences(path, encoding):
        words = [
            (where, split_conll_line(line))
            for where, line in sentence
            if not (line.startswith(DOCUMENT_START) or is_conll_comment(line))
        ]
        if not words:
            continue
        column_count = column_count or len(words[0][1])
        names = ["tokens", *(f"#{number}" for number in range(2, column_count))]
        names += ["tags"] * (column_count > 1)
        yield _transpose_words(words, columns.rename_numbered(names))


def read_conllu(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    """Yield each sentence's words, without multiword ranges (1-2) or empty nodes (1.1)."""
    for sentence in _read_sentences(path, encoding):
        words = [
            (where, line.split("\t"))
            for where, line in sentence
            if not re.match(r"#|\d+[-.]\d+\t", line)
        ]
        if not words:
            continue
        where, row = _transpose_words(words, columns.rename_numbered(CONLLU_FIELDS))
        for name in row.keys() & {"upos", "xpos", "deprel", "#4", "#5", "#8"}:
            row[name] = [None if tag == "_" else tag for tag in row[name]]
        yield where, row


def _read_sentences(path: Path, encoding: str) -> Iterator[list[Line]]:
    sentence: list[Line] = []
    for where, line in read_lines(path, encoding):
        if line.strip():
            sentence.append((where, line))
        elif sentence:
            yield sentence
            sentence = []
    if sentence:
        yield sentence


def _transpose_words(words: Sequence[tuple[str, list[str]]], names: Sequence[str]) -> Record:
    for where, cells in words:
        if len(cells) != len(names):
            raise PretraxError(
                f"{where} has {len(cells)} columns, and {len(names)} are expected. "
                "Give each word a line with every column, and end a sentence with a blank line."
            )
    return words[0][0], {name: [cells[i] for _, cells in words] for i, name in enumerate(names)}


def read_word_pairs(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    """Yield two words and their score from each line of a list without a header."""
    names = columns.rename_numbered(["word1", "word2", "score"])
    for where, line in read_lines(path, encoding):
        if not line.strip() or is_comment(line):
            continue
        if not (match := WORD_PAIR.fullmatch(line.strip())):
            raise PretraxError(
                f"{where} is not two words and a score. Correct it, or start the file with the "
                "header word1, word2, score."
            )
        yield where, dict(zip(names, match.group(1, 3, 4), strict=True))


def read_analogies(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    """Yield the four words of each line, with the group of the last ": group" line above it."""
    group = ""
    for where, line in read_lines(path, encoding):
        words = line.split()
        if not words or is_comment(line):
            continue
        if words[0] == ":":
            group = " ".join(words[1:])
        elif len(words) == len(WORDS):
            yield where, dict(zip(WORDS, words, strict=True)) | {"group": group}
        else:
            raise PretraxError(f"{where} has {len(words)} words. Give an analogy four.")


def flatten_questions(rows: Iterable[Record], columns: Columns) -> Iterator[Record]:
    """Yield `rows`, with a row for each question of SQuAD's data, paragraphs and qas."""
    for where, row in rows:
        name = next((n for n in ("qas", "paragraphs", "data") if _is_row_list(row.get(n))), None)
        if name is None or (name != "qas" and columns.values((where, row))):
            yield where, row
            continue
        shared = {field: value for field, value in row.items() if field not in (name, "version")}
        children = (
            (f"{where}, {name}[{index}]", shared | child) for index, child in enumerate(row[name])
        )
        yield from flatten_questions(children, columns)


def _is_row_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(child, dict) for child in value)
