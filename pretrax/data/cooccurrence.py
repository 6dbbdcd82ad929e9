"""How often words occur near one another, counted in bounded memory and kept in the cache."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pretrax.data.entries import cache_entry
from pretrax.data.layouts import Layout, Row
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary
from pretrax.errors import PretraxError
from pretrax.terminal import console

ENTRY = np.dtype([("word", "<i4"), ("context", "<i4"), ("count", "<f4")])
PAIRS_A_BAND = 2**25
"""The words are counted in bands, each with about so many pairs. Memory holds one band."""
TOKENS_AT_ONCE = 2**21


@functools.lru_cache(maxsize=16)
def cooccurrences(store: TokenStore, vocabulary: Vocabulary, window: int) -> np.ndarray:
    """Entries in the order of their words. Each pair within a document adds 1 / its distance.

    Unknown words are removed first.
    """

    def build(folder: Path) -> None:
        console.print("Counting co-occurrences")
        with (folder / "text.bin").open("wb") as file:
            for part in _known_text(store, vocabulary, window):
                file.write(part.data)
        text = np.asarray(np.memmap(folder / "text.bin", np.int32, "r"))
        counts = store.counts(vocabulary.size)
        bands = (np.cumsum(counts) - counts) * 2 * window // PAIRS_A_BAND
        with (folder / "entries.bin").open("wb") as file:
            for band in np.unique(bands):
                words = np.flatnonzero(bands == band)
                file.write(
                    _band(text, range(words[0], words[-1] + 1), vocabulary.size, window).data
                )
        (folder / "text.bin").unlink()

    key = [store.fingerprint, vocabulary.size, vocabulary.special, window]
    file = cache_entry("cooccurrences", key, build) / "entries.bin"
    if not file.stat().st_size:
        raise PretraxError(
            "No two known words share a document. Lower data.min_count, or give more text."
        )
    return np.asarray(np.memmap(file, ENTRY, "r"))


def _known_text(store: TokenStore, vocabulary: Vocabulary, window: int) -> Iterator[np.ndarray]:
    """With a window's worth of -1 round each document."""
    repeats = np.ones(vocabulary.size, np.intp)
    repeats[list(vocabulary.special)], repeats[vocabulary.eos] = 0, window
    yield np.full(window, -1, np.int32)
    for start in range(0, len(store.tokens), TOKENS_AT_ONCE):
        ids = store.tokens[start : start + TOKENS_AT_ONCE].astype(np.int32)
        yield np.where(ids == vocabulary.eos, -1, ids).repeat(repeats[ids])
    yield np.full(window, -1, np.int32)


def _band(text: np.ndarray, words: range, size: int, window: int) -> np.ndarray:
    from scipy import sparse

    offsets = np.r_[-window:0, 1 : window + 1]
    total: Any = sparse.csr_array((len(words), size), dtype=np.float64)
    for places in _places(text, words, PAIRS_A_BAND // (8 * window)):
        contexts = text[places[:, None] + offsets]
        seen = contexts >= 0
        rows = np.repeat(text[places] - words.start, seen.sum(1))
        shares = np.broadcast_to(1 / abs(offsets), seen.shape)[seen]
        # By column first, since turning that into rows sorts them in linear time.
        by_column: Any = sparse.coo_array((shares, (rows, contexts[seen])), total.shape)
        total += by_column.tocsc().tocsr()
    total = total.tocoo()
    return np.rec.fromarrays([total.row + words.start, total.col, total.data], ENTRY)


def _places(text: np.ndarray, words: range, at_once: int) -> Iterator[np.ndarray]:
    """Where these words stand, about so many at a time."""
    places = np.zeros(0, np.intp)
    for start in range(0, len(text), TOKENS_AT_ONCE):
        part = text[start : start + TOKENS_AT_ONCE]
        places = np.append(
            places, start + np.flatnonzero((part >= words.start) & (part < words.stop))
        )
        while len(places) >= at_once:
            yield places[:at_once]
            places = places[at_once:]
    yield places


@dataclass(frozen=True)
class Cooccurrences(Layout):
    """Evenly spaced entries: `tokens` has their words, and `extras` their contexts and counts."""

    window: int
    counts_text = True

    def count(self, store: TokenStore) -> int:
        return -(-len(cooccurrences(store, self.vocabulary, self.window)) // self.length)

    def blank(self) -> Row:
        return super().blank()._replace(extras=np.ones((2, self.length), np.float32))

    def read(self, store: TokenStore, index: int, rng: np.random.Generator) -> Row:
        entries = cooccurrences(store, self.vocabulary, self.window)[index :: self.count(store)]
        row, filled = self.blank(), slice(len(entries))
        row.tokens[filled], row.documents[filled] = entries["word"], 1
        row.extras[0, filled], row.extras[1, filled] = entries["context"], entries["count"]
        return row
