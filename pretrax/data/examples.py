"""Short texts, packed several to a row so that little of a batch is padding."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike


class Example(NamedTuple):
    """A text, or a few that must share a row. Each begins where `positions` is 0."""

    tokens: Int[np.ndarray, " n"]
    positions: Int[np.ndarray, " n"]
    segments: Int[np.ndarray, " n"]
    marks: Bool[np.ndarray, " n"]
    """Where an output is wanted."""
    labels: Float[np.ndarray, " n"]
    """The right output at each mark."""

    @classmethod
    def of(cls, tokens: ArrayLike, segments: ArrayLike = 0) -> Self:
        """One text, with nothing marked."""
        ids = np.asarray(tokens, np.int32)
        unmarked = np.zeros(len(ids), bool), np.zeros(len(ids), np.float32)
        return cls(ids, np.arange(len(ids)), np.full(len(ids), segments), *unmarked)

    def marked(
        self, columns: int | slice | Sequence[int] | np.ndarray, labels: ArrayLike = 0
    ) -> Self:
        marks, values = np.zeros_like(self.marks), np.zeros_like(self.labels)
        marks[columns], values[columns] = True, labels
        return self._replace(marks=marks, labels=values)

    @classmethod
    def joined(cls, examples: Sequence[Example]) -> Self:
        return cls._make(map(np.concatenate, zip(*examples, strict=True)))


class ExampleRows(NamedTuple):
    """The fields of the examples in each row, end to end, and then zeros."""

    tokens: Int[Array, "*rows n"]
    positions: Int[Array, "*rows n"]
    segments: Int[Array, "*rows n"]
    marks: Bool[Array, "*rows n"]
    labels: Float[Array, "*rows n"]
    documents: Int[Array, "*rows n"]
    """Numbers a row's texts from 1. 0 is padding."""
    examples: Int[Array, "*rows n"]
    """The same for its examples."""

    @classmethod
    def blank(cls, *shape: int) -> Self:
        kinds = (np.int32, np.int32, np.int32, bool, np.float32, np.int32, np.int32)
        return cls._make(np.zeros(shape, kind) for kind in kinds)

    @classmethod
    def of(cls, contents: Sequence[Sequence[Example]], rows: int, length: int) -> Self:
        batch = cls.blank(rows, length)
        for row, examples in enumerate(contents):
            joined, sizes = Example.joined(examples), [len(each.tokens) for each in examples]
            numbers = np.cumsum(joined.positions == 0), np.repeat(np.arange(len(sizes)) + 1, sizes)
            for field, values in zip(batch, (*joined, *numbers), strict=True):
                field[row, : len(values)] = values
        return batch


def pack(sizes: Sequence[int], length: int) -> list[list[int]]:
    """Rows of indices. Each row takes the largest item that still fits, until none does."""
    waiting = sorted(range(len(sizes)), key=sizes.__getitem__)
    assert not waiting or sizes[waiting[-1]] <= length
    rows = []
    while waiting:
        row, room = [], length
        while fitting := bisect.bisect_right(waiting, room, key=sizes.__getitem__):
            row.append(waiting.pop(fitting - 1))
            room -= sizes[row[-1]]
        rows.append(row)
    return rows


def bucket(size: int, least: int = 1) -> int:
    """The next power of two. Shapes that are rounded to these compile only a few times."""
    return max(least, 1 << max(0, size - 1).bit_length())
