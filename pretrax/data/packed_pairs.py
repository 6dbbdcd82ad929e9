"""The layout of parallel text: whole pairs, several to a row."""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from pretrax.data.layouts import Layout, Row
from pretrax.data.store import TokenStore
from pretrax.terminal import console

OPEN_ROWS = 64


@dataclass(frozen=True)
class PackedPairs(Layout):
    """Sources fill a row's first half, and their targets its second. A pair is one document.

    A source that is too long keeps its EOS. A target does not, or it would teach ending early.
    """

    def count(self, store: TokenStore) -> int:
        return int(_packing(store, self.length // 2)[-1]) // _pairs(store) + 1

    def read(self, store: TokenStore, index: int, rng: np.random.Generator) -> Row:
        room, total, row = self.length // 2, _pairs(store), self.blank()
        packing = _packing(store, room)
        pairs = packing[slice(*packing.searchsorted([index * total, (index + 1) * total]))] % total
        for side in (0, 1):
            starts = store.documents[2 * pairs + side]
            sizes = np.minimum(store.documents[2 * pairs + side + 1] - starts, room)
            ends = np.cumsum(sizes)
            text = np.repeat(starts - (ends - sizes), sizes) + np.arange(ends[-1])
            here = slice(side * room, side * room + ends[-1])
            row.tokens[here], row.word_starts[here] = store.tokens[text], store.word_starts[text]
            row.documents[here] = np.repeat(np.arange(len(pairs)) + 1, sizes)
            row.segments[here] = side
            if side == 0:
                row.tokens[ends - 1] = self.vocabulary.eos
        return row


def _pairs(store: TokenStore) -> int:
    return len(store.documents) // 2


@functools.lru_cache(maxsize=64)
def _packing(store: TokenStore, room: int) -> Int[np.ndarray, " pairs"]:
    """For each pair, its row times the number of pairs, plus its own index. Sorted."""
    sizes = np.diff(store.documents).reshape(-1, 2)
    if cut := np.any(sizes > room, axis=1).sum():
        console.print(f"{cut:,} of {len(sizes):,} pairs are cut to data.length={room}.")
    return store.table(f"pairs-{room}", lambda: _pack(np.minimum(sizes, room), room))


def _pack(sizes: Int[np.ndarray, "pairs 2"], room: int) -> Int[np.ndarray, " pairs"]:
    """A pair goes to the fullest open row that it fits. Failing that, the fullest is closed."""
    sources, targets = np.zeros((2, OPEN_ROWS), np.int64)  # the room that each open row has left
    rows = np.zeros(OPEN_ROWS, np.int64)
    placed, opened = np.empty(len(sizes), np.int64), 0
    for pair, (source, target) in enumerate(sizes):
        left = sources + targets
        place = np.argmin(left + 4 * room * ((sources < source) | (targets < target)))
        if sources[place] < source or targets[place] < target:
            sources[place], targets[place], rows[place], opened = room, room, opened, opened + 1
        sources[place] -= source
        targets[place] -= target
        placed[pair] = rows[place] * len(sizes) + pair
    return np.sort(placed)
