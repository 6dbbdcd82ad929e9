"""word2vec's rows: text with its frequent words thinned out, and words drawn as negatives."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pretrax.data.layouts import Layout, Row
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary
from pretrax.errors import PretraxError

FILL = 0.95
"""A row is this full on average, so that few overflow."""
NEGATIVE_POWER, TICKETS_A_WORD = 0.75, 32


class Odds(NamedTuple):
    kept: np.ndarray
    """Each id's chance to stay. Control tokens and the unknown token have none."""
    tickets: np.ndarray
    """Ids, each as often as it should be drawn."""
    mean_kept: float


@functools.lru_cache(maxsize=16)
def _odds(store: TokenStore, vocabulary: Vocabulary, threshold: float | None) -> Odds:
    counts = store.counts(vocabulary.size)
    counts[list(vocabulary.special)] = 0
    if not counts.any():
        raise PretraxError(
            "The text holds only unknown words. Lower data.min_count, or give more text."
        )
    ratios = (threshold or 1) * counts.sum() / np.maximum(counts, 1)
    kept = np.minimum(np.sqrt(ratios) + ratios, 1) * (counts > 0)
    edges, size = np.cumsum(counts**NEGATIVE_POWER), max(2**16, TICKETS_A_WORD * vocabulary.size)
    tickets = edges.searchsorted((np.arange(size) + 0.5) / size * edges[-1]).astype(np.int32)
    return Odds(kept.astype(np.float32), tickets, kept @ counts / len(store.tokens))


@dataclass(frozen=True)
class Subsampled(Layout):
    """Words are dropped afresh each epoch, before windows form. `extras` holds the negatives."""

    threshold: float | None
    negatives: int

    def _span(self, store: TokenStore) -> int:
        mean_kept = _odds(store, self.vocabulary, self.threshold).mean_kept
        return max(self.length, int(FILL * self.length / mean_kept))

    def count(self, store: TokenStore) -> int:
        return -(-len(store.tokens) // self._span(store))

    def blank(self) -> Row:
        return super().blank()._replace(extras=np.zeros(self.negatives, np.int32))

    def read(self, store: TokenStore, index: int, rng: np.random.Generator) -> Row:
        odds = _odds(store, self.vocabulary, self.threshold)
        span, row = self._span(store), self.blank()
        text = store.tokens[index * span : (index + 1) * span].astype(np.intp)
        kept = np.flatnonzero(rng.random(len(text), np.float32) < odds.kept[text])
        if len(kept) > self.length:
            kept = kept[rng.integers(len(kept) - self.length + 1) :][: self.length]
        row.tokens[: len(kept)] = text[kept]
        row.documents[: len(kept)] = 1 + np.flatnonzero(text == self.vocabulary.eos).searchsorted(
            kept
        )
        row.extras[:] = odds.tickets[
            (rng.random(self.negatives) * len(odds.tickets)).astype(np.intp)
        ]
        return row
