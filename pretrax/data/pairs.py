"""Layouts of two segments, A and B, where B may not be what follows A."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pretrax.data.chunks import sentence_chunks
from pretrax.data.layouts import NO_LABEL, Row, VectorizedLayout
from pretrax.data.spans import create_marker_span, create_text_span
from pretrax.data.store import TokenStore
from pretrax.errors import PretraxError

IS_NEXT, IS_NOT_NEXT = 0, 1
FAR_ROWS = 4
"""In a corpus of one document, an unrelated text lies at least this many rows away."""
MAX_UNRELATED_ATTEMPTS = 8
"""How often an unrelated text is drawn again because its first sentence does not fit."""


@dataclass(frozen=True)
class Pairs(VectorizedLayout):
    """[CLS] A [SEP] B [SEP], from whole sentences of one document.

    Half of the time `nsp` takes B from another document, and `sop` swaps A and B.
    """

    task: Literal["nsp", "sop", "none"]
    cls_last: bool = False
    """XLNet's order: A [SEP] B [SEP] [CLS], with [CLS] in a segment of its own."""

    @property
    def cls_place(self) -> Literal["first", "last"]:
        return "last" if self.cls_last else "first"

    def count(self, store: TokenStore) -> int:
        if self.task == "nsp":
            _require_unrelated_text(store, self.length)
        if len(store.tokens) <= 2 * (len(store.documents) - 1):
            raise PretraxError(
                "No document has two tokens, so none holds a sentence pair. "
                "Use longer documents, or an objective without pairs."
            )
        return len(sentence_chunks(store, self.length - 3, across_documents=False)) - 1

    def read_rows(
        self, store: TokenStore, indices: np.ndarray, rngs: Iterable[np.random.Generator]
    ) -> Row:
        generators = np.fromiter(rngs, object)
        capacity = self.length - 3
        chunks = sentence_chunks(store, capacity, across_documents=False)
        start = chunks[indices]
        eos_index = _find_interval(store.documents, start)[1] - 1
        stop = np.minimum(chunks[indices + 1], eos_index)  # [SEP] replaces EOS
        split, is_at_sentence = _draw_split(store, start, stop, generators)
        has_label = (start < split) & (split < stop) & (self.task != "none")
        label = _draw_labels(has_label, generators)

        # The start and the stop of each segment, as arrays of shape (2, rows).
        a = np.stack([start, split])
        b = np.stack([split, stop])
        negative = label == IS_NOT_NEXT
        if self.task == "sop":
            a[:, negative] = split[negative], stop[negative]
            b[:, negative] = start[negative], split[negative]
        else:
            # The size limit is that of the true B, so that length does not reveal the label.
            has_exact_size = (stop == eos_index) | ~is_at_sentence
            max_size = np.where(has_exact_size, stop - split, capacity - (split - start))
            b[:, negative] = _draw_unrelated_text(
                store,
                start[negative],
                stop[negative],
                max_size[negative],
                is_at_sentence[negative],
                self.length,
                generators[negative],
            )

        spans = [
            create_text_span(a[0], a[1]),
            create_marker_span(self.vocabulary.sep),
            create_text_span(b[0], b[1], segment=1),
            create_marker_span(self.vocabulary.sep, segment=1),
        ]
        if self.cls_last:
            spans.append(create_marker_span(self.vocabulary.cls, segment=2))
        else:
            spans.insert(0, create_marker_span(self.vocabulary.cls))
        return self.assemble_batch(store, spans, len(indices), label)


@dataclass(frozen=True)
class ReusedPairs(VectorizedLayout):
    """XLNet's rows: reused text, A [SEP] B [SEP] [CLS]. Half of the Bs are unrelated.

    A goes on from the reused text, and the next row starts where A does.
    """

    reused: int = 0
    both_directions: bool = False
    streams = True

    @property
    def cls_place(self) -> Literal["last"]:
        return "last"

    @property
    def directions(self) -> int:  # type: ignore[override]
        return 2 if self.both_directions else 1

    def count(self, store: TokenStore) -> int:
        _require_unrelated_text(store, self.length)
        return self.directions * -(-len(store.tokens) // self.reused)

    def read_rows(
        self, store: TokenStore, indices: np.ndarray, rngs: Iterable[np.random.Generator]
    ) -> Row:
        generators = np.fromiter(rngs, object)
        token_count = len(store.tokens)
        direction, indices = np.divmod(indices, -(-token_count // self.reused))
        backward = direction > 0
        offset = indices * self.reused
        size = np.minimum(self.length - 3, token_count - offset)
        start = np.where(backward, token_count - offset - size, offset)
        stop = start + size

        # The start and the stop of each span, as arrays of shape (2, rows).
        reused_size = np.minimum(self.reused, size)
        reused = np.where(backward, (stop - reused_size, stop), (start, start + reused_size))
        rest = np.where(backward, (start, stop - reused_size), (start + reused_size, stop))
        split, _ = _draw_split(store, rest[0], rest[1], generators)
        a = np.where(backward, (split, rest[1]), (rest[0], split))
        b = np.where(backward, (rest[0], split), (split, rest[1]))
        label = _draw_labels((rest[0] < split) & (split < rest[1]), generators)

        negative = label == IS_NOT_NEXT
        b_size = (b[1] - b[0])[negative]
        b_start, _ = _draw_unrelated_text(
            store,
            start[negative],
            stop[negative],
            b_size,
            np.ones(len(b_size), bool),
            self.length,
            generators[negative],
        )
        b[:, negative] = b_start, np.minimum(b_start + b_size, token_count)

        spans = [
            create_text_span(reused[0], reused[1], backward=backward),
            create_text_span(a[0], a[1], backward=backward),
            create_marker_span(self.vocabulary.sep),
            create_text_span(b[0], b[1], segment=1, backward=backward),
            create_marker_span(self.vocabulary.sep, segment=1),
            create_marker_span(self.vocabulary.cls, segment=2),
        ]
        return self.assemble_batch(store, spans, len(indices), label, backward)


def _find_interval(offsets: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the stop of the document or sentence that holds each of `indices`."""
    following = offsets.searchsorted(indices, side="right")
    return offsets[following - 1], offsets[following]


def _draw_integers(generators: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Draw an integer in `[0, bound)` from each of `generators`, with its entry of `bounds`."""
    draws = [rng.integers(bound) for rng, bound in zip(generators, bounds.tolist(), strict=True)]
    return np.array(draws, np.int64)


def _draw_labels(has_label: np.ndarray, generators: np.ndarray) -> np.ndarray:
    """Draw IS_NEXT or IS_NOT_NEXT where `has_label`. The other rows get NO_LABEL."""
    label = np.full(len(has_label), NO_LABEL)
    label[has_label] = _draw_integers(generators[has_label], np.full(has_label.sum(), 2))
    return label


def _draw_split(
    store: TokenStore, start: np.ndarray, stop: np.ndarray, generators: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a random index in `(start, stop)` for each row, and whether a sentence starts there.

    The index is a sentence start if the interval holds one, and `stop` if it is empty.
    """
    first, last = store.sentences.searchsorted((start + 1, stop))
    is_at_sentence = first < last
    choice_count = np.where(is_at_sentence, last - first, stop - start - 1)
    has_choice = choice_count > 0
    choice = np.zeros_like(start)
    choice[has_choice] = _draw_integers(generators[has_choice], choice_count[has_choice])
    split = np.where(has_choice, start + 1 + choice, stop)
    split[is_at_sentence] = store.sentences[(first + choice)[is_at_sentence]]
    return split, is_at_sentence


def _require_unrelated_text(store: TokenStore, length: int) -> None:
    needed = 2 * (FAR_ROWS + 1) * length
    if len(store.documents) == 2 and len(store.tokens) < needed:
        raise PretraxError(
            f"Sentence pairs need unrelated text, but the training or validation text is one "
            f"document of {len(store.tokens)} tokens. Give two documents or {needed} tokens, "
            "or lower data.length."
        )


def _find_related_text(
    store: TokenStore, start: np.ndarray, stop: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the interval that counts as related to `[start, stop)`, in rows of `length` tokens.

    It is the text's documents or, if those are the whole store, the FAR_ROWS rows on each side.
    """
    token_count = len(store.tokens)
    related_start, _ = _find_interval(store.documents, start)
    _, related_stop = _find_interval(store.documents, stop - 1)
    covers_store = related_stop - related_start == token_count
    related_start[covers_store] = np.maximum(start[covers_store] - FAR_ROWS * length, 0)
    related_stop[covers_store] = np.minimum(stop[covers_store] + FAR_ROWS * length, token_count)
    # A stream's row may span all of a tiny corpus. Then only its first token is excluded.
    covers_store = related_stop - related_start >= token_count - 1
    related_start[covers_store] = start[covers_store]
    related_stop[covers_store] = start[covers_store] + 1
    return related_start, related_stop


def _draw_unrelated_text(
    store: TokenStore,
    text_start: np.ndarray,
    text_stop: np.ndarray,
    max_size: np.ndarray,
    whole_sentences: np.ndarray,
    length: int,
    generators: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the stop of up to `max_size` tokens unrelated to each row's text."""
    token_count = len(store.tokens)
    related_start, related_stop = _find_related_text(store, text_start, text_stop, length)
    related_size = related_stop - related_start
    choice_count = token_count - 1 - related_size + (related_stop == token_count)
    starts = np.zeros_like(text_start)
    stops = np.zeros_like(text_start)
    rows = np.arange(len(text_start))
    for _ in range(MAX_UNRELATED_ATTEMPTS):
        if not len(rows):
            break
        index = _draw_integers(generators[rows], choice_count[rows])
        index += related_size[rows] * (index >= related_start[rows])
        document_start, document_stop = _find_interval(store.documents, index)
        eos_index = document_stop - 1
        index = np.maximum(document_start, np.minimum(index, eos_index - 1))
        sentence_start, _ = _find_interval(store.sentences, index)
        is_related = (related_start[rows] <= sentence_start) & (sentence_start < related_stop[rows])
        start = np.where(whole_sentences[rows] & ~is_related, sentence_start, index)
        stop = np.minimum(start + max_size[rows], eos_index)

        # A true B ends with a whole sentence, so a row draws again if none fits.
        needs_boundary = whole_sentences[rows] & (stop < eos_index)
        boundary, _ = _find_interval(store.sentences, stop)
        has_boundary = boundary > start
        starts[rows] = start
        stops[rows] = np.where(needs_boundary & has_boundary, boundary, stop)
        rows = rows[needs_boundary & ~has_boundary]
    return starts, stops
