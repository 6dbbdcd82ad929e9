"""A model's vector for each token, in word2vec's text format."""

import itertools
from pathlib import Path

from pretrax.errors import PretraxError
from pretrax.exchange.destination import report_write_errors
from pretrax.exchange.tensors import Arrays
from pretrax.files import new_file
from pretrax.objectives import Objective
from pretrax.objectives.baselines.vectors import VECTORS
from pretrax.training.given_vectors import TABLE

NUMBER_FORMAT = "%.7g"
CHECKED_LINE_COUNT = 1000
MAX_HEADER_BYTES = 64


def check_vectors_destination(path: Path, overwrite: bool) -> None:
    """Raise unless `path` is missing or, with `overwrite`, an earlier export of vectors."""
    if not path.exists():
        return
    if not overwrite:
        raise PretraxError(f"{path} exists. Name a new file, or add --overwrite.")
    if not (path.is_file() and _is_exported_vectors(path)):
        raise PretraxError(
            f"{path} was not replaced: it is not a file of vectors that Pretrax exported. "
            "Name a new file."
        )


def _is_exported_vectors(path: Path) -> bool:
    """Return whether the file is laid out, and its numbers printed, as `write_vectors` does.

    word2vec's format has no room for a marker. Other tools print more digits, or fewer.
    """
    needs_all_digits = False
    try:
        with path.open("rb") as file:
            token_count, width = map(int, file.readline(MAX_HEADER_BYTES).split())
            lines = list(itertools.islice(file, CHECKED_LINE_COUNT))
            if len(lines) + sum(1 for _ in file) != token_count:
                return False
        for line in lines:
            numbers = line.decode().removesuffix("\n").split(" ")[1:]
            if len(numbers) != width or any(NUMBER_FORMAT % float(n) != n for n in numbers):
                return False
            needs_all_digits |= any(f"{float(n):.6g}" != n for n in numbers)
    except ValueError:
        return False
    return needs_all_digits


def write_vectors(out: Path, objective: Objective, weights: Arrays, overwrite: bool) -> None:
    """Tokens are spelt as their tokenizer has them. Control tokens are left out."""
    table, vocabulary = weights.get(VECTORS, weights.get(TABLE)), objective.vocabulary
    if table is None or objective.sparse:
        raise PretraxError("This model has no table of dense vectors. Use pretrax embed instead.")
    spellings = vocabulary.spellings
    ids = [
        index for index in vocabulary.ordinary() if spellings[index].split() == [spellings[index]]
    ]
    numbers = f" {NUMBER_FORMAT}" * table.shape[1] + "\n"
    with report_write_errors(out), new_file(out, None, overwrite) as file:
        file.write(f"{len(ids)} {table.shape[1]}\n".encode())
        file.writelines((spellings[i] + numbers % tuple(table[i].tolist())).encode() for i in ids)
