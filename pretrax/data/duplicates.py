"""Counts the repeated documents and passages of a corpus."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pretrax.data.survey import Survey

MAX_DOCUMENT_HASHES = 1 << 22
"""With more pieces than this, the count of duplicate documents is estimated from a sample."""
MAX_WINDOW_HASHES = 1 << 18


def count_duplicates(surveys: Sequence[Survey]) -> list[dict[str, float]]:
    """Return how much of each source repeats earlier text, of itself or of a previous source."""
    document_stride = 1 + sum(survey.pieces for survey in surveys) // MAX_DOCUMENT_HASHES
    window_stride = 1 + sum(survey.windows for survey in surveys) // MAX_WINDOW_HASHES
    documents = _count_repeats(surveys, _read_document_hashes, document_stride)
    windows = _count_repeats(surveys, _read_window_hashes, window_stride)
    return [
        {
            "duplicate_documents": document_stride * duplicate_count,
            "repeated_fraction": repeat_count / max(1, window_count),
        }
        for (duplicate_count, _), (repeat_count, window_count) in zip(
            documents, windows, strict=True
        )
    ]


def _read_document_hashes(survey: Survey) -> Iterator[np.ndarray]:
    for pieces in survey.read_pieces():
        has_letters = (pieces["stop"] > pieces["start"]) | ~pieces["is_first"]
        yield pieces["prefix_hash"][pieces["is_last"] & has_letters]


def _read_window_hashes(survey: Survey) -> Iterator[np.ndarray]:
    return (batch.window_hashes for batch in survey.read_batches())


def _count_repeats(
    surveys: Sequence[Survey], read_hashes: Callable[[Survey], Iterator[np.ndarray]], stride: int
) -> Iterator[tuple[int, int]]:
    """Yield each survey's number of repeated hashes and of all hashes, among one in `stride`.

    Sampling by hash value keeps either all or none of the copies of a text.
    """
    seen = np.zeros(0, np.uint64)
    for survey in surveys:
        hash_count = 0
        samples = [seen]
        for hashes in read_hashes(survey):
            sample = hashes[hashes <= np.iinfo(np.uint64).max // stride]
            hash_count += len(sample)
            samples.append(_drop_repeats(sample))
        previous_count = len(seen)
        seen = _drop_repeats(np.concatenate(samples))
        yield hash_count - (len(seen) - previous_count), hash_count


def _drop_repeats(hashes: np.ndarray) -> np.ndarray:
    """Return the distinct `hashes`. Sorting is many times faster than `np.unique`'s hash table."""
    hashes = np.sort(hashes)
    return np.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])
