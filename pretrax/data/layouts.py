"""Layouts: how a token store is cut into rows, any of which can be read by its index."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from pretrax.data.chunks import sentence_chunks
from pretrax.data.seeding import Seeds, create_generators
from pretrax.data.spans import Span, concatenate_spans, create_marker_span, create_text_span
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary

NO_LABEL = -1


class Row(NamedTuple):
    """One row as `Objective.prepare` gets it. A batch is a Row with a leading axis."""

    tokens: Int[Array, " n"]
    documents: Int[Array, " n"]
    """Equal within a document and never 0, except at padding. Only this says what is padding."""
    word_starts: Bool[Array, " n"]
    segments: Int[Array, " n"]
    label: Int[Array, ""]
    """Of a pair: 0 if B follows A, 1 if not. Otherwise NO_LABEL."""
    continues: Bool[Array, ""]
    """Whether this row's text goes on from the row in the same place of the previous batch."""
    backward: Bool[Array, ""]
    """Whether the text is reversed."""
    extras: Any = None
    """An array of whatever else a layout supplies."""


def stack_rows(rows: Sequence[Row]) -> Row:
    return Row._make(
        None if each[0] is None else np.stack(each) for each in zip(*rows, strict=True)
    )


def select_rows(batch: Row, index: int | slice) -> Row:
    """Return `batch` with each of its arrays indexed by `index`."""
    return Row._make(None if values is None else values[index] for values in batch)


class Piece(NamedTuple):
    """A stretch of the store, or one marker such as [SEP], and the segment that it belongs to."""

    content: range | int
    segment: int = 0


@dataclass(frozen=True)
class Layout(ABC):
    vocabulary: Vocabulary
    length: int

    streams: ClassVar[bool] = False
    """Whether row i + 1 should follow row i, in the same place of the next batch."""
    counts_text: ClassVar[bool] = False
    """Whether rows hold counts of the whole text, which no other text can validate."""
    directions: ClassVar[int] = 1
    """With 2, the second half of the rows read the text backward."""

    @property
    def cls_place(self) -> Literal["first", "last"] | None:
        """Where [CLS] stands, if rows have it. Later text must be framed in the same way."""
        return None

    @abstractmethod
    def count(self, store: TokenStore) -> int:
        """How many rows the store holds. Raises PretraxError if it is of no use."""

    @abstractmethod
    def read(self, store: TokenStore, index: int, rng: np.random.Generator) -> Row: ...

    def read_batch(self, store: TokenStore, indices: Int[np.ndarray, " rows"], seeds: Seeds) -> Row:
        """Return the stacked rows that `read` gives for `indices`, each with its own seed."""
        rows = [
            self.read(store, index, np.random.default_rng(seed))
            for index, seed in zip(indices.tolist(), seeds, strict=True)
        ]
        return stack_rows(rows)

    def blank(self) -> Row:
        """A row of nothing but padding."""
        fields = (
            np.full(self.length, self.vocabulary.pad, np.int32),
            np.zeros(self.length, np.int32),
            np.ones(self.length, bool),
            np.zeros(self.length, np.int32),
            np.int32(NO_LABEL),
            np.False_,
            np.False_,
            None,
        )
        return Row._make(fields)

    def assemble(self, store: TokenStore, *pieces: Piece, label: int = NO_LABEL) -> Row:
        """The pieces end to end, then padding. A marker takes the document of the text before."""
        spans = []
        for content, segment in pieces:
            if isinstance(content, range):
                spans.append(Span(content.start, len(content), content.step, segment))
            else:
                spans.append(create_marker_span(content, segment))
        return self._extract_row(self.assemble_batch(store, spans, row_count=1, label=label))

    def assemble_batch(
        self,
        store: TokenStore,
        spans: Sequence[Span],
        row_count: int,
        label: np.ndarray | int = NO_LABEL,
        backward: np.ndarray | bool = False,
    ) -> Row:
        """Return a batch of `row_count` rows, each of which holds `spans` and then padding."""
        shape = (row_count, self.length)
        fields = concatenate_spans(store, spans, shape, self.vocabulary.pad) | {
            "label": np.full(row_count, label, np.int32),
            "continues": np.zeros(row_count, bool),
            "backward": np.full(row_count, backward, bool),
        }
        return Row._make(fields.get(name) for name in Row._fields)

    def _extract_row(self, batch: Row) -> Row:
        """Return the only row of `batch`, with the `extras` of a blank row."""
        return select_rows(batch, 0)._replace(extras=self.blank().extras)


@dataclass(frozen=True)
class VectorizedLayout(Layout):
    """A layout that computes all rows of a batch with array operations."""

    @abstractmethod
    def read_rows(
        self,
        store: TokenStore,
        indices: Int[np.ndarray, " rows"],
        rngs: Iterable[np.random.Generator],
    ) -> Row:
        """Return the batch of the rows at `indices`. Each row draws only from its own generator."""

    def read(self, store: TokenStore, index: int, rng: np.random.Generator) -> Row:
        return self._extract_row(self.read_rows(store, np.array([index]), [rng]))

    def read_batch(self, store: TokenStore, indices: Int[np.ndarray, " rows"], seeds: Seeds) -> Row:
        # `read_rows` would bypass a subclass's own `read` or `blank`.
        if type(self).read is not VectorizedLayout.read or type(self).blank is not Layout.blank:
            return super().read_batch(store, indices, seeds)
        return self.read_rows(store, indices, create_generators(seeds))


@dataclass(frozen=True)
class Packed(VectorizedLayout):
    """Documents end to end, cut into full rows. The last row is padded, so nothing is dropped."""

    overlap: int = 0
    """Tokens shared with the next row. With 1, each token but the first is a next token once."""

    def count(self, store: TokenStore) -> int:
        return -(-(len(store.tokens) - self.overlap) // (self.length - self.overlap))

    def read_rows(
        self, store: TokenStore, indices: np.ndarray, rngs: Iterable[np.random.Generator]
    ) -> Row:
        start = indices * (self.length - self.overlap)
        stop = np.minimum(start + self.length, len(store.tokens))
        return self.assemble_batch(store, [create_text_span(start, stop)], len(indices))


@dataclass(frozen=True)
class Stream(Packed):
    """Packed rows that follow one another from batch to batch, for objectives with memory."""

    streams = True


@dataclass(frozen=True)
class Framed(VectorizedLayout):
    """[CLS] text [SEP], framed after cutting. The text runs on across documents."""

    whole_sentences: bool = False

    @property
    def cls_place(self) -> Literal["first"]:
        return "first"

    def count(self, store: TokenStore) -> int:
        if self.whole_sentences:
            return len(sentence_chunks(store, self.length - 2, across_documents=True)) - 1
        return -(-len(store.tokens) // (self.length - 2))

    def read_rows(
        self, store: TokenStore, indices: np.ndarray, rngs: Iterable[np.random.Generator]
    ) -> Row:
        capacity = self.length - 2
        if self.whole_sentences:
            chunks = sentence_chunks(store, capacity, across_documents=True)
            start = chunks[indices]
            stop = chunks[indices + 1]
        else:
            start = indices * capacity
            stop = np.minimum(start + capacity, len(store.tokens))
        spans = [
            create_marker_span(self.vocabulary.cls),
            create_text_span(start, stop),
            create_marker_span(self.vocabulary.sep),
        ]
        return self.assemble_batch(store, spans, len(indices))
