"""Cuts documents into pieces of bounded size, so that memory does not follow the longest one."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

SHORTEST_CUT = 2_000
LONGEST_PIECE = 16_000
MAX_WHITESPACE_PIECES = 32
_CONTEXT = 200

# In order of preference. No token spans a lone space, so cutting before one changes nothing.
_CUTS = (re.compile(r"(?<=\S) (?=\S)"), re.compile(r"(?<=\S)\s|(?<=\u3002)\w"))
_WHITESPACE = re.compile(r"\s+")


class Piece(NamedTuple):
    text: str
    before: str = ""
    """The last of its document's text before it."""
    target: str = ""
    """Of a pair, which goes whole to training or is held out whole."""

    @property
    def first(self) -> bool:
        return not self.before


def cut(fragments: Iterable[tuple[str, bool]]) -> Iterator[Piece]:
    """Joined, a document's pieces are its text without the whitespace around it.

    Where the cuts fall depends on the text alone, not on the fragments that it came in.
    A run of whitespace is truncated after it has filled `MAX_WHITESPACE_PIECES` pieces.
    """
    pending: list[str] = []
    added, before = 0, ""
    whitespace_pieces = 0
    for fragment, ends in fragments:
        if fragment := fragment if pending else fragment.lstrip():
            pending.append(fragment)
            added += len(fragment)
        if not ends and added < 8 * LONGEST_PIECE:
            continue
        text, start, added = "".join(pending), 0, 0
        end = len(text.rstrip())
        # An unfinished document keeps back all that the next cut could depend on.
        while end - start > (0 if ends else LONGEST_PIECE):
            stop = _next_cut(text, start, end)
            piece = Piece(text[start:stop], before)
            yield piece
            start, before = stop, text[stop - _CONTEXT : stop]
            whitespace_pieces = whitespace_pieces + 1 if piece.text.isspace() else 0
            is_truncated = whitespace_pieces == MAX_WHITESPACE_PIECES
            if is_truncated and (whitespace := _WHITESPACE.match(text, start)):
                start = whitespace.end()
        # Whitespace after this limit is dropped whatever follows it, so it is not buffered.
        limit = end + (MAX_WHITESPACE_PIECES + 1) * LONGEST_PIECE
        pending, before = ([], "") if ends else ([text[start:limit]], before)


def _next_cut(text: str, start: int, end: int) -> int:
    limit = min(end, start + LONGEST_PIECE)
    if match := _CUTS[0].search(text, start + SHORTEST_CUT, limit):
        return match.start()
    if limit < end and (match := _CUTS[1].search(text, start + LONGEST_PIECE // 2, limit)):
        return match.start()
    return limit
