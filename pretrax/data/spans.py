"""Concatenates spans of a token store into rows, for all rows of a batch at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from pretrax.data.store import TokenStore
from pretrax.errors import PretraxError

RowValues = Int[np.ndarray, " rows"] | int
"""A value for each row, or one value for all rows."""

MAX_DOCUMENT_ID = 2**31 - 1


class Span(NamedTuple):
    """In each row, the `size` tokens at the store indices `first`, `first + step`, and so on.

    With `step` 0 it is a marker: `size` copies of the token id `marker`.
    """

    first: RowValues
    size: RowValues
    step: RowValues
    segment: RowValues
    marker: RowValues = 0


def create_text_span(
    start: RowValues, stop: RowValues, segment: int = 0, backward: np.ndarray | bool = False
) -> Span:
    """Return the span of the store indices in `[start, stop)`, descending where `backward`."""
    first = np.where(backward, stop - 1, start)
    return Span(first, np.maximum(stop - start, 0), np.where(backward, -1, 1), segment)


def create_marker_span(token: int, segment: int = 0) -> Span:
    """Return the span of one `token` that is not in the store, such as [SEP]."""
    return Span(first=0, size=1, step=0, segment=segment, marker=token)


def concatenate_spans(
    store: TokenStore, spans: Sequence[Span], shape: tuple[int, int], padding_token: int
) -> dict[str, np.ndarray]:
    """Return the per-token fields of `Row`, each of `shape`: `spans` in order, then padding."""
    row_count, length = shape
    table = np.zeros((len(Span._fields), row_count, len(spans) + 1), np.int64)
    for span_index, span in enumerate(spans):
        for field_index, values in enumerate(span):
            table[field_index, :, span_index] = values
    first, size, step, segment, marker = table
    row_sizes = size.sum(axis=1)
    if row_sizes.max() > length:
        raise PretraxError(
            f"A layout put {row_sizes.max()} tokens in a row of length {length}. "
            "Shorten its pieces, or raise data.length."
        )
    size[:, -1] = length - row_sizes
    marker[:, -1] = padding_token

    is_text = (step != 0) & (size > 0)
    last = first + (size - 1) * step
    first_document = store.documents.searchsorted(first, side="right") - 1
    last_document = store.documents.searchsorted(last, side="right") - 1
    # A marker belongs to the document of the text before it, or else to document 0.
    previous_document = np.zeros(row_count, np.int64)
    for span_index in range(len(spans)):
        previous_document = np.where(
            is_text[:, span_index], last_document[:, span_index], previous_document
        )
        last_document[:, span_index] = previous_document
    last_document[:, -1] = -1
    first_document = np.where(is_text, first_document, last_document)

    # From here on, the rows are one flat sequence of non-empty spans.
    is_used = size > 0
    first, size, step, segment, marker = table[:, is_used]
    tokens, word_starts = _gather_tokens(store, first, size, step, marker)
    fields = {
        "tokens": tokens,
        "word_starts": word_starts,
        "segments": np.repeat(segment.astype(np.int32), size),
        "documents": _compute_document_ids(
            store, first, size, step, first_document[is_used], last_document[is_used]
        ),
    }
    return {name: values.reshape(shape) for name, values in fields.items()}


def _gather_tokens(
    store: TokenStore, first: np.ndarray, size: np.ndarray, step: np.ndarray, marker: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the token ids and the word starts of a flat sequence of non-empty spans."""
    # The store indices are the cumulative sum of the steps, with a jump at each span's offset.
    jumps = first.copy()
    jumps[1:] -= (first + (size - 1) * step)[:-1]
    indices = np.repeat(step, size)
    indices[np.cumsum(size) - size] = jumps
    np.cumsum(indices, out=indices)

    is_marker = step == 0
    is_marker_token = np.repeat(is_marker, size)
    tokens = store.tokens.take(indices).astype(np.int32)
    tokens[is_marker_token] = np.repeat(marker[is_marker], size[is_marker])
    return tokens, store.word_starts.take(indices) | is_marker_token


def _compute_document_ids(
    store: TokenStore,
    first: np.ndarray,
    size: np.ndarray,
    step: np.ndarray,
    first_document: np.ndarray,
    last_document: np.ndarray,
) -> np.ndarray:
    """Return each token's document id, by splitting the spans into runs of one document.

    The id is the document's index plus 1. The index -1 denotes padding, whose id is 0.
    """
    run_counts = np.abs(last_document - first_document) + 1
    run_span = np.repeat(np.arange(len(size)), run_counts)
    index_in_span = np.arange(len(run_span)) - (np.cumsum(run_counts) - run_counts)[run_span]
    run_document = first_document[run_span] + index_in_span * np.sign(step)[run_span]

    # A span's later runs start where it enters their document, from below or from above.
    run_offsets = (np.cumsum(size) - size)[run_span]
    is_later = index_in_span > 0
    later_span = run_span[is_later]
    is_backward = step[later_span] < 0
    entry_index = store.documents[run_document[is_later] + is_backward] - is_backward
    run_offsets[is_later] -= (first[later_span] - entry_index) // step[later_span]

    run_ids = np.where(run_document < 0, 0, run_document % MAX_DOCUMENT_ID + 1)
    return np.repeat(run_ids.astype(np.int32), np.diff(run_offsets, append=size.sum()))
