"""Finds the passages, lines and documents that a query text shares with a reference text.

The query's hashes are held in memory, a chunk at a time, and the reference's are streamed.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pretrax.data.hashing import MAX_WINDOW_GAP, WINDOW_LENGTH, HashBatch, join_batches
from pretrax.data.ranges import Ranges
from pretrax.data.selection import SELECTION_STRIDE, Selection, read_selections

CHUNK_HASHES = 1 << 22
"""Bounds the memory. This many hashes represent about 80 MB of text."""

# The lengths count letters.
MIN_DOCUMENT_LENGTH = 24
"""A shorter document or line, such as a heading, equals another without being a copy of it."""
MIN_PASSAGE_LENGTH = 128
"""Formulaic text shares shorter passages by chance."""
COPY_THRESHOLDS = {MIN_PASSAGE_LENGTH: 0.2, 400: 0.02, 1500: 0.0}
"""The query has copies if shared passages of such a length cover more than such a fraction of it.
Distinct Wikipedia articles share passages of up to 1,000 letters, in under 1% of their text."""
COPY_DOCUMENT_FRACTION = 0.8
COPY_LINE_FRACTION = 0.2
"""The query has copies if shared lines are more than this fraction of it."""
BOILERPLATE_RATIO = 10


class HashTable:
    """A set of 64-bit hashes, with a bitmap that rejects most absent ones without a search."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.hashes, self.inverse = np.unique(hashes, return_inverse=True)
        bit_count = len(self.hashes).bit_length() + 4
        self._shift = np.uint64(64 - bit_count)
        self._bitmap = np.zeros(1 << bit_count, bool)
        self._bitmap[self.hashes[self.hashes != 0] >> self._shift] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the `hashes` that are members, and their indices in the table."""
        rows = np.flatnonzero(self._bitmap.take((hashes >> self._shift).view(np.int64)))
        rows = rows[hashes[rows].argsort()]  # sorted keys make the search cache-friendly
        keys = hashes[rows]
        indices = self.hashes.searchsorted(keys).clip(max=len(self.hashes) - 1)
        is_member = (self.hashes[indices] == keys) & (keys != 0)
        return rows[is_member], indices[is_member]


@dataclass(frozen=True)
class Matches:
    """A chunk of the query, and where it occurs in the reference."""

    query: HashBatch
    is_piece_matched: np.ndarray
    window_counts: np.ndarray
    """The number of occurrences of each window."""
    window_origins: np.ndarray
    """The stop position of the last occurrence of each window."""
    line_counts: np.ndarray
    """The number of occurrences of each line."""

    def count_shared_letters(self) -> np.ndarray:
        """Return the number of letters of each piece that occur in the reference."""
        pieces = self.query.pieces
        shared = Ranges.union(
            self._merge_windows(self.window_counts > 0), self._find_shared_lines()
        )
        shared_counts = shared.count_within(pieces["start"], pieces["stop"])
        return np.where(self.is_piece_matched, pieces["stop"] - pieces["start"], shared_counts)

    @cached_property
    def is_piece_copied(self) -> np.ndarray:
        pieces = self.query.pieces
        is_long = (pieces["stop"] - pieces["start"] >= MIN_DOCUMENT_LENGTH) | ~pieces["is_first"]
        return self.is_piece_matched & (is_long | pieces["is_pair"])

    @cached_property
    def is_window_copied(self) -> np.ndarray:
        return (self.window_counts > 0) & ~self._find_boilerplate()

    @cached_property
    def is_line_copied(self) -> np.ndarray:
        """Lines of pairs are not copies: distinct sources may have the same target."""
        is_boilerplate = _find_frequent(self.line_counts, self._line_owners)
        is_pair = self.query.pieces["is_pair"][self._line_owners]
        return (self.line_counts > 0) & self._is_line_long & ~is_boilerplate & ~is_pair

    @cached_property
    def _line_owners(self) -> np.ndarray:
        """The index of the piece in which each line ends."""
        return self.query.pieces["stop"].searchsorted(self.query.lines["stop"])

    @property
    def _is_line_long(self) -> np.ndarray:
        return self.query.lines["stop"] - self.query.lines["start"] >= MIN_DOCUMENT_LENGTH

    def has_copies(self) -> bool:
        """Return whether the texts share more than distinct documents do."""
        pieces = self.query.pieces
        lengths = pieces["stop"] - pieces["start"]
        if (
            _merge_lines(self.query.lines[self.is_line_copied]).size
            > COPY_LINE_FRACTION * lengths.sum()
        ):
            return True
        passage_lengths = self._measure_passages(self.is_window_copied)
        copied_counts = {
            min_length: self._count_covered_letters(passage_lengths >= min_length)
            for min_length in COPY_THRESHOLDS
        }
        has_copied_passages = any(
            copied_counts[min_length].sum() > fraction * lengths.sum()
            for min_length, fraction in COPY_THRESHOLDS.items()
        )
        is_near_copy = copied_counts[MIN_PASSAGE_LENGTH] > COPY_DOCUMENT_FRACTION * lengths
        is_near_copy &= pieces["is_first"] & pieces["is_last"]
        return bool(has_copied_passages or self.is_piece_copied.any() or is_near_copy.any())

    def _find_shared_lines(self) -> Ranges:
        """Return the shared lines. A short one counts only if such lines are most of its piece."""
        pieces = self.query.pieces
        is_matched = self.line_counts > 0
        matched = _merge_lines(self.query.lines[is_matched])
        matched_counts = matched.count_within(pieces["start"], pieces["stop"])
        is_mostly_matched = 2 * matched_counts > pieces["stop"] - pieces["start"]
        is_counted = self._is_line_long | is_mostly_matched[self._line_owners]
        return _merge_lines(self.query.lines[is_matched & is_counted])

    def _merge_windows(self, window_mask: np.ndarray) -> Ranges:
        stops = self.query.window_stops[window_mask]
        return Ranges.merge(stops - WINDOW_LENGTH, stops)

    def _count_covered_letters(self, window_mask: np.ndarray) -> np.ndarray:
        """Return the number of letters of each piece that are in the windows of `window_mask`."""
        covered = self._merge_windows(window_mask)
        return covered.count_within(self.query.pieces["start"], self.query.pieces["stop"])

    def _find_boilerplate(self) -> np.ndarray:
        """Return whether each window overlaps one that is far more frequent than its neighbours.

        Such a window belongs to a template or a licence header, which a model should train on.
        """
        stops = self.query.window_stops
        owners = self.query.pieces["stop"].searchsorted(stops)
        frequent = self._merge_windows(_find_frequent(self.window_counts, owners))
        return frequent.count_within(stops - WINDOW_LENGTH, stops) > 0

    def _measure_passages(self, window_mask: np.ndarray) -> np.ndarray:
        """Return the length of the shared passage that contains each window of `window_mask`.

        A passage is contiguous in both texts. The other windows get 0.
        """
        stops = self.query.window_stops[window_mask]
        gaps = np.diff(stops, prepend=-SELECTION_STRIDE)
        origin_gaps = np.diff(self.window_origins[window_mask], prepend=0)
        continues = (gaps == origin_gaps) & (gaps <= MAX_WINDOW_GAP)
        passages = np.cumsum(~continues)
        lengths = np.zeros(len(window_mask))
        lengths[window_mask] = WINDOW_LENGTH + np.bincount(passages, gaps * continues)[passages]
        return lengths


def _merge_lines(lines: np.ndarray) -> Ranges:
    return Ranges.merge(lines["start"], lines["stop"])


def _find_frequent(counts: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return whether each count is far above the lower quartile of its piece in `owners`."""
    sorted_counts = counts[np.lexsort([counts, owners])]
    first_rows = owners.searchsorted(owners)
    last_rows = owners.searchsorted(owners, "right") - 1
    lower_quartiles = sorted_counts[first_rows + (last_rows - first_rows) // 4]
    return counts > BOILERPLATE_RATIO * lower_quartiles.clip(min=1)


class Comparison(NamedTuple):
    overlap: float
    """The fraction of the query's letters that occur in the reference."""
    has_copies: bool


def find_matches(query: Iterable[HashBatch], reference: Sequence[Selection]) -> Iterator[Matches]:
    for chunk in join_batches(query, CHUNK_HASHES):
        piece_table = HashTable(_get_piece_hashes(chunk.pieces))
        line_table = HashTable(chunk.lines["hash"])
        line_counts = np.zeros(len(line_table.hashes), np.int64)
        window_table = HashTable(chunk.window_hashes)
        is_piece_matched = np.zeros(len(piece_table.hashes), bool)
        counts = np.zeros(len(window_table.hashes), np.int64)
        origins = np.zeros(len(window_table.hashes), np.int64)
        for batch in read_selections(reference):
            _, indices = piece_table.find(_get_piece_hashes(batch.pieces))
            is_piece_matched[indices] = True
            _, indices = line_table.find(batch.lines["hash"])
            np.add.at(line_counts, indices, 1)
            rows, indices = window_table.find(batch.window_hashes)
            np.add.at(counts, indices, 1)
            np.maximum.at(origins, indices, batch.window_stops[rows])
        has_letters = chunk.pieces["stop"] > chunk.pieces["start"]
        yield Matches(
            chunk,
            is_piece_matched[piece_table.inverse].reshape(-1, 2).any(axis=1) & has_letters,
            counts[window_table.inverse],
            origins[window_table.inverse],
            line_counts[line_table.inverse],
        )


def compare_texts(query: Sequence[Selection], reference: Sequence[Selection]) -> Comparison:
    shared_count = 0
    has_copies = False
    for matches in find_matches(read_selections(query, with_context=True), reference):
        shared_count += int(matches.count_shared_letters().sum())
        has_copies = has_copies or matches.has_copies()
    counts = [selection.count_letters() for selection in query]
    letter_count = sum(count.assigned - count.removed for count in counts)
    return Comparison(shared_count / max(1, letter_count), has_copies)


def locate_copies(query: Sequence[Selection], reference: Sequence[Selection]) -> list[Ranges]:
    """Return the letters of each selection of `reference` that are in `query`, less boilerplate."""
    found = []
    for matches in find_matches(read_selections(query, with_context=True), reference):
        piece_table = HashTable(_get_piece_hashes(matches.query.pieces[matches.is_piece_copied]))
        line_table = HashTable(matches.query.lines["hash"][matches.is_line_copied])
        window_table = HashTable(matches.query.window_hashes[matches.is_window_copied])
        for pieces, window_hashes, window_stops, lines in read_selections(reference):
            passages = _expand_windows(window_stops[window_table.find(window_hashes)[0]], pieces)
            lines = lines[line_table.find(lines["hash"])[0]]
            passages = Ranges.union(passages, _merge_lines(lines))
            starts = pieces["start"]
            stops = pieces["stop"]
            is_whole = pieces["is_pair"] & (passages.count_within(starts, stops) > 0)
            is_whole[piece_table.find(_get_piece_hashes(pieces))[0] // 2] = True
            found += [passages, Ranges.merge(starts[is_whole], stops[is_whole])]
    copies = Ranges.union(*found)
    offsets = range(0, len(reference) * SELECTION_STRIDE, SELECTION_STRIDE)
    return [copies.clip(offset, offset + SELECTION_STRIDE).shift(-offset) for offset in offsets]


def _get_piece_hashes(pieces: np.ndarray) -> np.ndarray:
    """Return two consecutive hashes for each piece. A match of either is a match of the piece."""
    return np.stack([pieces["prefix_hash"], pieces["pair_hash"]], axis=1).ravel()


def _expand_windows(stops: np.ndarray, pieces: np.ndarray) -> Ranges:
    """Return the passages of `pieces` that the shared windows ending at `stops` belong to.

    A passage extends past its outermost selected windows, but not into another document.
    """
    starts = stops - WINDOW_LENGTH
    first = pieces[pieces["stop"].searchsorted(starts, "right")]
    last = pieces[pieces["stop"].searchsorted(stops)]
    lower = starts - MAX_WINDOW_GAP
    upper = stops + MAX_WINDOW_GAP
    np.maximum(lower, np.minimum(starts, first["start"]), out=lower, where=first["is_first"])
    np.minimum(upper, last["stop"], out=upper, where=last["is_last"])

    # A window that spans two documents removes nothing of one that has windows of its own.
    min_length = WINDOW_LENGTH + MAX_WINDOW_GAP
    leaves_first = first["is_last"] & (stops > first["stop"])
    enters_last = last["is_first"] & (starts < last["start"])
    np.copyto(
        lower, first["stop"], where=leaves_first & (first["stop"] - first["start"] >= min_length)
    )
    np.copyto(
        upper, last["start"], where=enters_last & (last["stop"] - last["start"] >= min_length)
    )
    return Ranges.merge(lower, upper)
