"""Decides which text is held out, before any tokenizer is trained or any row is shuffled."""

import hashlib
import re
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pretrax.data.hashing import MAX_WINDOW_GAP, find_letters
from pretrax.data.pieces import Piece
from pretrax.data.progress import tracked
from pretrax.data.ranges import Ranges
from pretrax.data.sources import Source
from pretrax.data.survey import Survey
from pretrax.errors import PretraxError

_BUCKETS = 1 << 18
_LONGEST_STRETCH = 32
_FEWEST_FOR_TWO = 8
_FEWEST_FOR_TEST = 20
_PARTIAL_WORD = re.compile(r"\S{0,24}\s+")


@dataclass(frozen=True, eq=False)
class Split:
    """A source, dealt out to "train" and the `held` parts.

    Documents go by a hash of their opening, so copies of one stay together. Where that cannot come
    near the share, as in one large file, evenly spaced stretches go instead.
    """

    survey: Survey
    held: tuple[str, ...] = ()
    share: float = 0.0
    test_phase: float = 0.5
    """Where a test stretch ends, as a fraction of the distance between validation stretches."""
    removed: Mapping[str, Ranges] = field(default_factory=dict)
    """By part, the letters that it omits because they are copies of held-out text."""

    @property
    def source(self) -> Source:
        return self.survey.source

    @property
    def parts(self) -> tuple[str, ...]:
        return ("train", *self.held)

    def key(self) -> object:
        removed = {
            part: hashlib.sha256(ranges.edges.tobytes()).hexdigest()
            for part, ranges in self.removed.items()
        }
        placement = [self.share, self.test_phase] if self.held else None
        return [self.survey.key, self.held, placement, removed]

    def get_removed(self, part: str) -> Ranges:
        return self.removed.get(part, Ranges())

    def assign_parts(self) -> Iterator[np.ndarray]:
        """Yield, for each batch of the survey, each piece's index into `parts`."""
        if self.survey.pieces == 1 and self.held:
            raise PretraxError(
                f"{self.source.label} is one short document, so none of it can be held out. "
                "Give data.valid, more text, or data.document=line if each line is a document."
            )
        piece_count = 0
        for pieces in self.survey.read_pieces():
            if (limits := self._bucket_limits) is None:
                yield self._assign_stretches(piece_count + np.arange(len(pieces)))
            else:
                # The buckets after the last limit are the training part's.
                intervals = np.searchsorted(limits, pieces["checksum"] % _BUCKETS, "right")
                yield (intervals + 1) % (len(limits) + 1)
            piece_count += len(pieces)

    def pieces(self, action: str) -> Generator[tuple[str, Piece]]:
        """Each piece with its part. A stretch, and what follows it, opens a new document.

        So does the text after a removed passage. A pair becomes two documents.
        """
        open_part: str | None = "train"
        pieces = tracked(self.source.pieces(Counter()), action, self.survey.characters)
        # The lengths differ only if the text has changed, which `Survey.check_unchanged` reports.
        for piece, (part, removed) in zip(pieces, self._plan_pieces(), strict=False):
            if part != open_part:
                piece = piece._replace(before="")
            open_part = part
            if removed is None:
                yield part, piece
                if piece.target:
                    yield part, Piece(piece.target)
            elif not piece.target:
                fragments, keeps_end = _remove_letters(piece, removed)
                yield from ((part, fragment) for fragment in fragments)
                if not keeps_end:
                    open_part = None

    def _plan_pieces(self) -> Iterator[tuple[str, Ranges | None]]:
        """Yield each piece's part, and its removed letters, counted from the piece's start."""
        parts = self.parts
        for pieces, indices in zip(self.survey.read_pieces(), self.assign_parts(), strict=True):
            starts = pieces["start"]
            stops = pieces["stop"]
            removed_by_piece = {}
            for part_index, part in enumerate(parts):
                removed = self.get_removed(part).clip(starts[0], stops[-1])
                is_affected = (indices == part_index) & (removed.count_within(starts, stops) > 0)
                for row in np.flatnonzero(is_affected).tolist():
                    removed_by_piece[row] = removed.clip(starts[row], stops[row]).shift(
                        -starts[row]
                    )
            for row, part_index in enumerate(indices.tolist()):
                yield parts[part_index], removed_by_piece.get(row)

    @property
    def _held_count(self) -> int:
        """The number of held-out parts that the source is large enough for."""
        if self.survey.pieces >= _FEWEST_FOR_TEST:
            return len(self.held)
        return len(self.held[:1])

    @property
    def _fewest(self) -> int:
        """Documents in a held-out part. Sentence pairs need a second one for unrelated text."""
        return 2 if self.survey.pieces >= _FEWEST_FOR_TWO else 1

    @cached_property
    def _bucket_limits(self) -> list[int] | None:
        """The bucket at which each held-out part ends, or None if whole documents will not do."""
        if not self.held:
            return []
        bucket_sizes = np.zeros(_BUCKETS, np.int64)
        for pieces in self.survey.read_pieces():
            np.add.at(bucket_sizes, pieces["checksum"] % _BUCKETS, pieces["characters"].astype(int))
        total, running = self.survey.characters, np.cumsum(bucket_sizes)
        if 2 * bucket_sizes.max() > total:
            return None  # the other documents would not stand for the corpus
        wanted = self.share * total
        slack = min(total / 8, max(wanted, 100_000))
        limits, taken = [], 0
        for _ in range(self._held_count):
            ends = np.unique(running[running > taken])[self._fewest - 1 :]
            ends = ends[(ends >= taken + wanted) & (ends <= taken + wanted + slack)]
            if not len(ends):
                return None
            taken = int(ends[0])
            limits.append(int(running.searchsorted(taken)) + 1)
        return limits

    def _assign_stretches(self, piece_indices: np.ndarray) -> np.ndarray:
        wanted = max(self._fewest, round(self.share * self.survey.pieces))
        length = min(max(1, wanted // 8), _LONGEST_STRETCH)
        period = self.survey.pieces // (wanted // length)
        phases = piece_indices % period
        # Validation text closes each period.
        ends = [period, max(length, int(period * self.test_phase))][: self._held_count]
        conditions = [(end - length <= phases) & (phases < end) for end in ends]
        return np.select(conditions, range(1, len(ends) + 1), 0)


def _remove_letters(piece: Piece, removed: Ranges) -> tuple[list[Piece], bool]:
    """Return the fragments of `piece` outside `removed`, and whether the last one ends `piece`."""
    _, offsets = find_letters(piece.text)
    character_offsets = np.append(offsets, len(piece.text))
    fragments = []
    keeps_end = False
    for start, stop in np.r_[0, removed.edges, len(offsets)].reshape(-1, 2).tolist():
        if stop - start < MAX_WINDOW_GAP:
            continue
        keeps_end = stop == len(offsets)
        if start:
            text = _strip_partial_word(piece.text[offsets[start - 1] + 1 : character_offsets[stop]])
            fragment = Piece(text)
        else:
            fragment = piece._replace(text=piece.text[: character_offsets[stop]])
        if not keeps_end:
            fragment = fragment._replace(text=_strip_partial_word(fragment.text[::-1])[::-1])
        fragments.append(fragment)
    return fragments, keeps_end


def _strip_partial_word(text: str) -> str:
    """Return `text` from its first word boundary on, if there is one near its start."""
    match = _PARTIAL_WORD.match(text)
    return text[match.end() :] if match else text
