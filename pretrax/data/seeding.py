"""One random generator for each row of a batch, seeded in one vectorized pass.

`np.random.default_rng` spends most of its time on hashing its seed, which takes longer than
reading a row. `create_generators` computes the same hash, `SeedSequence`'s, for all rows at once.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int, UInt32, UInt64
from numpy.random.bit_generator import ISeedSequence

Seeds = UInt32[np.ndarray, "rows words"]

# The parameters of SeedSequence, whose output NumPy keeps the same across versions.
POOL_SIZE = 4
POOL_HASH_CONSTANTS = (0x43B0D7E5, 0x931E8875)
OUTPUT_HASH_CONSTANTS = (0x8B51F9DD, 0x58F38DED)
MIX_MULTIPLIERS = (0xCA01F9DD, 0x4973F715)


def create_seeds(prefix: Sequence[int], row_ids: Int[np.ndarray, " rows"]) -> Seeds:
    """Return the 32-bit words of `(*prefix, row_id)` for each of `row_ids`, all below 2**32."""
    prefix_words = []
    for number in map(int, prefix):
        for shift in range(0, max(1, number.bit_length()), 32):
            prefix_words.append((number >> shift) % 2**32)
    seeds = np.empty((len(row_ids), len(prefix_words) + 1), np.uint32)
    seeds[:, :-1] = prefix_words
    seeds[:, -1] = row_ids
    return seeds


def create_generators(seeds: Seeds) -> Iterator[np.random.Generator]:
    """Yield, for each of `seeds`, a generator in the state of `np.random.default_rng(seed)`."""
    for state in _hash_seeds(seeds):
        yield np.random.Generator(np.random.PCG64(_HashedSeed(state)))  # type: ignore[arg-type]


class _HashedSeed(ISeedSequence):
    def __init__(self, state: UInt64[np.ndarray, " 4"]) -> None:
        self.state = state

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        """Return the four 64-bit words that PCG64 requests."""
        return self.state


class _Hasher:
    """A multiplicative hash whose multiplier advances with each call."""

    def __init__(self, multiplier: int, growth_factor: int) -> None:
        self.multiplier = multiplier
        self.growth_factor = growth_factor

    def hash_words(self, words: np.ndarray) -> np.ndarray:
        words = words ^ self.multiplier
        self.multiplier = self.multiplier * self.growth_factor % 2**32
        words *= self.multiplier
        return words ^ (words >> 16)


def _mix_words(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    words = target * MIX_MULTIPLIERS[0] - source * MIX_MULTIPLIERS[1]
    return words ^ (words >> 16)


def _hash_seeds(seeds: Seeds) -> UInt64[np.ndarray, "rows 4"]:
    """Return `SeedSequence(seed).generate_state(4, np.uint64)` for each of `seeds`."""
    columns = list(seeds.T)
    columns += [np.zeros(len(seeds), np.uint32)] * (POOL_SIZE - len(columns))
    hasher = _Hasher(*POOL_HASH_CONSTANTS)
    pool = [hasher.hash_words(column) for column in columns[:POOL_SIZE]]
    for source, target in itertools.permutations(range(POOL_SIZE), 2):
        pool[target] = _mix_words(pool[target], hasher.hash_words(pool[source]))
    for column in columns[POOL_SIZE:]:
        pool = [_mix_words(words, hasher.hash_words(column)) for words in pool]
    hasher = _Hasher(*OUTPUT_HASH_CONSTANTS)
    output = np.stack([hasher.hash_words(words) for words in pool + pool], axis=1)
    return output.view(np.uint64)
