"""Content hashes of text that ignore whitespace, case, accents and sentence punctuation.

The characters that remain are called letters here, and all positions count letters. A window is
`WINDOW_LENGTH` consecutive letters. Only the windows that are closed syncmers (Edgar, 2021) are
hashed. That property depends on the window's content alone, so two texts select the same windows
of a shared passage at any alignment. About one in 16 is selected, and at least one in
`MAX_WINDOW_GAP`. Short lines may contain no selected window, so they are also hashed whole.
"""

import functools
import hashlib
import sys
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pretrax.data.pieces import Piece

WINDOW_LENGTH = 64
"""About 13 English words."""
MAX_WINDOW_GAP = 32
MIN_LINE_LENGTH = 8
MAX_LINE_LENGTH = 256
"""Windows cover most of a longer line."""
BATCH_CHARACTERS = 1 << 17
LINE_DTYPE = np.dtype([("start", "<i8"), ("stop", "<i8"), ("hash", "<u8")])
PIECE_DTYPE = np.dtype(
    [
        ("start", "<i8"),
        ("stop", "<i8"),
        ("characters", "<u4"),
        # The CRC-32 of the document's first piece, which assigns the document to a split.
        ("checksum", "<u4"),
        # Of the document's letters up to the end of this piece. Of a pair: of its source.
        ("prefix_hash", "<u8"),
        # Of both sides of a pair, in either order. 0 for other text.
        ("pair_hash", "<u8"),
        ("is_first", "?"),
        ("is_last", "?"),
        ("is_pair", "?"),
    ]
)

_IGNORED_CATEGORIES = {"Zs", "Zl", "Zp", "Cc", "Cf", "Pi", "Pf"}
_IGNORED_CHARACTERS = {*".,;:!?'\"`\u201a\u201e\u3001\u3002", *map(chr, range(0x300, 0x370))}
_SEED_MULTIPLIER = np.uint32(0x9E3779B1)
_WINDOW_MULTIPLIERS = np.frombuffer(hashlib.sha512().digest(), "<u8") | np.uint64(1)
_LINE_MULTIPLIERS = np.frombuffer(hashlib.shake_128().digest(MAX_LINE_LENGTH), "<u8") | np.uint64(1)


class HashBatch(NamedTuple):
    """The hashes of consecutive pieces, and of the windows and lines that end in them."""

    pieces: np.ndarray
    """Of `PIECE_DTYPE`."""
    window_hashes: np.ndarray
    window_stops: np.ndarray
    lines: np.ndarray
    """Of `LINE_DTYPE`. A document, and each side of a pair, also starts a line."""


def find_letters(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the 16-bit code of each letter of `text`, and its character offset."""
    return _select_letters(_get_code_points(text))


def _get_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _select_letters(code_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    codes = _build_letter_table().take(code_points)
    offsets = np.flatnonzero(codes != 0)
    return codes.take(offsets), offsets


def hash_pieces(pieces: Iterable[Piece]) -> Iterator[HashBatch]:
    """Hash `pieces` as one stream of letters, in which windows cross document boundaries."""
    hasher = _StreamHasher()
    # NumPy releases the GIL, so a batch is hashed while the next one is read.
    with ThreadPoolExecutor(max_workers=1) as executor:
        futures = (executor.submit(hasher.hash_batch, *batch) for batch in _batch_pieces(pieces))
        for future, _ in pairwise(chain(futures, [None])):
            assert future is not None
            yield future.result()


class _StreamHasher:
    """The state that continues from one batch of pieces to the next."""

    def __init__(self) -> None:
        self._position = 0
        self._context = np.zeros(0, np.uint8)
        self._line_start = 0
        self._document_hash = hashlib.sha256()
        self._checksum = 0

    def hash_batch(self, batch: list[Piece], ends_document: bool) -> HashBatch:
        sides = [side for piece in batch for side in (piece.text, piece.target)]
        code_points = _get_code_points("".join(sides))
        letters, offsets = _select_letters(code_points)
        character_edges = np.cumsum([0, *map(len, sides)])
        edges = offsets.searchsorted(character_edges)

        checksums = []
        digests = []
        for piece, (start, stop) in zip(batch, edges[:-1].reshape(-1, 2).tolist(), strict=True):
            if piece.first:
                self._document_hash = hashlib.sha256()
                self._checksum = zlib.crc32(piece.text.encode(errors="surrogatepass"))
            self._document_hash.update(letters[start:stop].data)
            digests.append(self._document_hash.digest()[:8])
            checksums.append(self._checksum)

        records = np.zeros(len(batch), PIECE_DTYPE)
        records["start"] = self._position + edges[:-1:2]
        records["stop"] = self._position + edges[2::2]
        records["characters"] = np.diff(character_edges[::2])
        records["checksum"] = checksums
        records["prefix_hash"] = np.frombuffer(b"".join(digests), "<u8")
        records["is_first"] = [piece.first for piece in batch]
        records["is_last"] = np.append(records["is_first"][1:], ends_document)
        records["is_pair"] = [bool(piece.target) for piece in batch]

        pair_rows = np.flatnonzero(records["is_pair"])
        target_edges = edges[1:].reshape(-1, 2)[pair_rows]
        target_hashes = _hash_ranges(letters, target_edges)
        records["pair_hash"][pair_rows] = records["prefix_hash"][pair_rows] + target_hashes

        line_edges = [
            offsets.searchsorted(np.flatnonzero(code_points == ord("\n"))),
            edges[2::2][records["is_last"]],
            target_edges[:, 0],
        ]
        stream = np.concatenate([self._context, (letters ^ (letters >> 8)).astype(np.uint8)])
        stream_start = self._position - len(self._context)
        lines = self._find_lines(self._position + np.sort(np.concatenate(line_edges)))
        lines["hash"] = _hash_lines(
            stream, lines["start"] - stream_start, lines["stop"] - stream_start
        )
        hashed_count = max(0, len(self._context) - (WINDOW_LENGTH - 1))
        window_hashes, window_stops = _hash_windows(stream[hashed_count:])
        window_stops += stream_start + hashed_count
        self._position += len(letters)
        self._context = stream[-MAX_LINE_LENGTH:]
        return HashBatch(records, window_hashes, window_stops, lines)

    def _find_lines(self, stops: np.ndarray) -> np.ndarray:
        """Return the lines that end at `stops` and have a length to be hashed, without hashes."""
        edges = np.append(self._line_start, stops)
        self._line_start = int(edges[-1])
        lengths = np.diff(edges)
        rows = np.flatnonzero((lengths >= MIN_LINE_LENGTH) & (lengths <= MAX_LINE_LENGTH))
        lines = np.zeros(len(rows), LINE_DTYPE)
        lines["start"] = edges[rows]
        lines["stop"] = edges[rows + 1]
        return lines


def join_batches(batches: Iterable[HashBatch], min_hash_count: int) -> Iterator[HashBatch]:
    """Concatenate consecutive `batches` until they have `min_hash_count` hashes."""
    pending: list[HashBatch] = []
    hash_count = 0
    for batch in batches:
        pending.append(batch)
        hash_count += len(batch.pieces) + len(batch.window_hashes) + len(batch.lines)
        if hash_count >= min_hash_count:
            yield HashBatch(*map(np.concatenate, zip(*pending, strict=True)))
            pending = []
            hash_count = 0
    if pending:
        yield HashBatch(*map(np.concatenate, zip(*pending, strict=True)))


def _batch_pieces(pieces: Iterable[Piece]) -> Iterator[tuple[list[Piece], bool]]:
    """Yield batches of `pieces`, each with whether its last piece ends a document."""
    batch: list[Piece] = []
    character_count = 0
    for piece in pieces:
        if character_count >= BATCH_CHARACTERS:
            yield batch, piece.first
            batch = []
            character_count = 0
        batch.append(piece)
        character_count += len(piece.text) + len(piece.target)
    if batch:
        yield batch, True


def _hash_ranges(letters: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return what `prefix_hash` would be for each row of `edges`, a start and a stop."""
    digests = [
        hashlib.sha256(letters[start:stop].data).digest()[:8] for start, stop in edges.tolist()
    ]
    return np.frombuffer(b"".join(digests), "<u8")


def _hash_lines(codes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the hash of each line, read as 8-byte words. The last may overlap the previous."""
    if not len(starts):
        return np.zeros(0, np.uint64)
    lengths = stops - starts
    word_counts = (lengths + 7) // 8
    word_stops = np.cumsum(word_counts)
    word_starts = word_stops - word_counts
    word_indices = np.arange(word_stops[-1]) - np.repeat(word_starts, word_counts)
    positions = np.repeat(starts, word_counts) + 8 * word_indices
    positions[word_stops - 1] = stops - 8
    words = sliding_window_view(codes, 8).view("<u8")[:, 0][positions]
    words ^= words >> np.uint64(32)
    words *= _LINE_MULTIPLIERS[word_indices]
    return np.add.reduceat(words, word_starts) + lengths.astype(np.uint64)


def _hash_windows(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash and the stop position of each selected window of the 8-bit `codes`."""
    window_count = len(codes) - WINDOW_LENGTH + 1
    if window_count <= 0:
        return np.zeros(0, np.uint64), np.zeros(0, np.int64)
    seeds = sliding_window_view(codes, 4).view("<u4")[:, 0] * _SEED_MULTIPLIER

    # A window is selected if, of its first MAX_WINDOW_GAP + 1 seeds, an outer one is the least.
    minima = seeds
    width = 1
    while width < MAX_WINDOW_GAP:
        minima = np.minimum(minima[:-width], minima[width:])
        width *= 2
    is_first_least = seeds[:window_count] <= minima[1:][:window_count]
    is_last_least = seeds[MAX_WINDOW_GAP:][:window_count] <= minima[:window_count]
    starts = np.flatnonzero(is_first_least | is_last_least)

    words = sliding_window_view(codes, WINDOW_LENGTH)[starts].view("<u8")
    words ^= words >> np.uint64(32)
    return words @ _WINDOW_MULTIPLIERS, starts + WINDOW_LENGTH


@functools.cache
def _build_letter_table() -> np.ndarray:
    """Return the letter code of each code point, with 0 for an ignored character."""
    # Code points above 16 bits share the codes of the surrogates, which no valid text uses.
    table = np.resize(np.arange(0xD800, 0xE000, dtype="<u2"), sys.maxunicode + 1)
    table[:0x10000] = [_normalize_character(chr(code_point)) for code_point in range(0x10000)]
    return table


def _normalize_character(character: str) -> int:
    category = unicodedata.category(character)
    if category == "Pd":
        return ord("-")
    if category in ("Lo", "Co", "Cs", "Cn") and not unicodedata.decomposition(character):
        return ord(character)  # most characters: they have neither case nor accents
    kept = [
        component
        for component in unicodedata.normalize("NFKD", character).casefold()
        if component not in _IGNORED_CHARACTERS
        and unicodedata.category(component) not in _IGNORED_CATEGORIES
    ]
    if not kept:
        return 0
    if len(kept) == 1 and ord(kept[0]) < 0x10000:
        return ord(kept[0])
    return ord(character)
