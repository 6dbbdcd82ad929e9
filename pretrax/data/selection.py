"""The content hashes of one part of a split, in the form in which texts are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pretrax.data.hashing import MAX_LINE_LENGTH, WINDOW_LENGTH, HashBatch
from pretrax.data.holdout import Split
from pretrax.data.parallel import Pair
from pretrax.data.ranges import Ranges

SELECTION_STRIDE = 1 << 48
"""In a sequence of selections, the letter positions of each start at its index times this."""


class LetterCounts(NamedTuple):
    assigned: int
    removed: int
    """Of the assigned letters."""


class Selection(NamedTuple):
    split: Split
    part: str = "train"

    def remove(self, ranges: Ranges) -> Selection:
        """Return the selection without the letters in `ranges`."""
        removed = Ranges.union(self.split.get_removed(self.part), ranges)
        split = replace(self.split, removed={**self.split.removed, self.part: removed})
        return Selection(split, self.part)

    def count_letters(self) -> LetterCounts:
        assigned_count = 0
        removed_count = 0
        for pieces, indices in zip(
            self.split.survey.read_pieces(), self.split.assign_parts(), strict=True
        ):
            removed = self._clip_removed(pieces)
            selected = pieces[indices == self.split.parts.index(self.part)]
            assigned_count += int((selected["stop"] - selected["start"]).sum())
            removed_count += int(removed.count_within(selected["start"], selected["stop"]).sum())
        return LetterCounts(assigned_count, removed_count)

    def read_batches(self, with_context: bool) -> Iterator[HashBatch]:
        """Yield the part's pieces, and the windows and lines that lie entirely in its kept text.

        `with_context` adds the windows that cross an edge of the part inside a document.
        A piece with removed letters gets 0 for both its hashes, which is never matched.
        """
        part_index = self.split.parts.index(self.part)
        preceding = Ranges()
        omitted = Ranges()
        for batch, indices in zip(
            self.split.survey.read_batches(), self.split.assign_parts(), strict=True
        ):
            removed = self._clip_removed(batch.pieces)
            other_pieces = batch.pieces[indices != part_index]
            other_parts = Ranges.merge(other_pieces["start"], other_pieces["stop"])
            batch_start = batch.pieces["start"][0]
            omitted = omitted.clip(batch_start - MAX_LINE_LENGTH, batch_start)
            omitted = Ranges.union(omitted, removed, other_parts)
            if with_context:
                other_parts = _shrink_inside_documents(other_parts, batch.pieces)
            excluded = Ranges.union(preceding, removed, other_parts)
            batch_stop = batch.pieces["stop"][-1]
            preceding = excluded.clip(batch_stop - WINDOW_LENGTH, batch_stop)

            pieces = batch.pieces[indices == part_index]
            is_incomplete = removed.count_within(pieces["start"], pieces["stop"]) > 0
            pieces["prefix_hash"][is_incomplete] = 0
            pieces["pair_hash"][is_incomplete] = 0
            if len(pieces):
                is_kept = _mask_windows(batch.window_stops, excluded)
                omitted_counts = omitted.count_within(batch.lines["start"], batch.lines["stop"])
                lines = batch.lines.compress(omitted_counts == 0)
                yield HashBatch(
                    pieces, batch.window_hashes[is_kept], batch.window_stops[is_kept], lines
                )

    def _clip_removed(self, pieces: np.ndarray) -> Ranges:
        return self.split.get_removed(self.part).clip(pieces["start"][0], pieces["stop"][-1])


def read_pairs(selections: Sequence[Selection]) -> list[Pair]:
    """Return the pairs of parallel text, as they are written."""
    texts = [
        piece.text
        for selection in selections
        for part, piece in selection.split.pieces("Reading")
        if part == selection.part
    ]
    return list(zip(texts[::2], texts[1::2], strict=True))


def read_selections(
    selections: Sequence[Selection], with_context: bool = False
) -> Iterator[HashBatch]:
    """Yield the batches of `selections`, with letter positions that increase throughout."""
    for index, selection in enumerate(selections):
        offset = index * SELECTION_STRIDE
        for pieces, hashes, stops, lines in selection.read_batches(with_context):
            for records in (pieces, lines):
                records["start"] += offset
                records["stop"] += offset
            yield HashBatch(pieces, hashes, stops + offset, lines)


def _shrink_inside_documents(ranges: Ranges, pieces: np.ndarray) -> Ranges:
    """Shrink `ranges` by almost a window at each edge that is inside a document of `pieces`."""
    inner_edges = pieces["start"][1:][~pieces["is_first"][1:]]
    margins = np.isin(ranges.edges, inner_edges) * (WINDOW_LENGTH - 1)
    return Ranges.merge(ranges.starts + margins[0::2], ranges.stops - margins[1::2])


def _mask_windows(window_stops: np.ndarray, excluded: Ranges) -> np.ndarray:
    """Return whether each window is disjoint from `excluded`."""
    masked = Ranges.merge(
        window_stops.searchsorted(excluded.starts, "right"),
        window_stops.searchsorted(excluded.stops + WINDOW_LENGTH),
    )
    run_lengths = np.diff(np.r_[0, masked.edges, len(window_stops)])
    return np.repeat(np.arange(len(run_lengths)) % 2 == 0, run_lengths)
