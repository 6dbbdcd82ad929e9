"""Batches as pure functions of the seed and the step, so that resuming replays nothing."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import grain
import numpy as np

from pretrax.data.layouts import Layout, Row, select_rows, stack_rows
from pretrax.data.row_order import interleave_sources, shuffle_positions
from pretrax.data.seeding import create_seeds
from pretrax.data.spacing import evenly_spaced
from pretrax.data.store import TokenStore

LONGEST_RUN = 256
"""A stream reads this many rows in order at most, then jumps to other text."""
VALIDATION_SEED = 0
TOKENS_PER_READ = 2**19
MAX_STEPS_PER_READ = 8
"""Smaller batches are read several steps at a time, to amortize the fixed cost of a read."""


def _merge_batches(batches: Sequence[Row], groups: np.ndarray) -> Row:
    """Return one batch whose row `i` is the next unused row of `batches[groups[i]]`."""
    if len(batches) == 1:
        return batches[0]
    fields: list[np.ndarray | None] = []
    for parts in zip(*batches, strict=True):
        if parts[0] is None:
            fields.append(None)
            continue
        merged = np.empty((len(groups), *parts[0].shape[1:]), np.result_type(*parts))
        for group, part in enumerate(parts):
            merged[groups == group] = part
        fields.append(merged)
    return Row._make(fields)


class TrainingBatches:
    """Each epoch visits every row once, in a new order. Streams are shuffled in runs of rows."""

    def __init__(
        self,
        sources: Sequence[tuple[TokenStore, float]],
        layout: Layout,
        batch_size: int,
        seed: int,
    ) -> None:
        self.layout, self.batch_size, self.seed = layout, batch_size, seed
        self.stores = [store for store, _ in sources]
        self.counts = [layout.count(store) for store in self.stores]
        self.run = min(LONGEST_RUN, -(-min(self.counts) // batch_size)) if layout.streams else 1
        self.weights = [weight for _, weight in sources]
        self.shuffle_seeds = np.random.SeedSequence(seed).generate_state(len(sources)).tolist()
        # All steps of a stream's run share one lookup.
        self._get_runs = lru_cache(maxsize=1)(self._compute_runs)

    def at(self, step: int, places: Sequence[int] | None = None) -> Row:
        """The rows in `places` of a step's batch; by default, all of them."""
        return self._read_steps(range(step, step + 1), self._resolve_slots(places))[0]

    def between(self, start: int, stop: int, places: Sequence[int] | None = None) -> Iterator[Row]:
        """The batches of these steps, read ahead on a thread."""
        slots = self._resolve_slots(places)
        step_count = TOKENS_PER_READ // (len(slots) * self.layout.length)
        step_count = min(max(step_count, 1), MAX_STEPS_PER_READ)
        reads = grain.MapDataset.range(start, stop, step_count).map(
            lambda first: self._read_steps(range(first, min(first + step_count, stop)), slots)
        )
        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
        return itertools.chain.from_iterable(reads.to_iter_dataset(options))

    def _resolve_slots(self, slots: Sequence[int] | None) -> tuple[int, ...]:
        """Return the row indices within a batch that `slots` selects. None selects all."""
        if slots is None:
            slots = range(self.batch_size)
        return tuple(slots)

    def _compute_runs(self, turn: int, slots: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the source and the first row index of the run that each slot reads in `turn`."""
        positions = turn * self.batch_size + np.array(slots)
        sources, source_positions = interleave_sources(positions, self.weights)
        run_indices = np.zeros_like(positions)
        for source in np.unique(sources):
            rows = sources == source
            run_count = -(-self.counts[source] // self.run)
            run_indices[rows] = shuffle_positions(
                source_positions[rows], run_count, self.shuffle_seeds[source]
            )
        return sources, run_indices * self.run

    def _read_steps(self, steps: range, slots: tuple[int, ...]) -> list[Row]:
        """Return the batch of each of `steps`, with one `read_batch` call for each source."""
        runs = [self._get_runs(step // self.run, slots) for step in steps]
        sources, first_indices = np.concatenate(runs, axis=1)
        offsets = np.repeat(np.array(steps) % self.run, len(slots))
        counts = np.array(self.counts)[sources]
        indices = (first_indices + offsets) % counts  # the last run wraps round
        seeds = np.concatenate([create_seeds((self.seed, step), np.array(slots)) for step in steps])

        used_sources, groups = np.unique(sources, return_inverse=True)
        batches = []
        for source in used_sources:
            rows = sources == source
            batches.append(self.layout.read_batch(self.stores[source], indices[rows], seeds[rows]))
        continues = (offsets > 0) & (indices % (counts // self.layout.directions) > 0)
        merged = _merge_batches(batches, groups)._replace(continues=continues)
        return [
            select_rows(merged, slice(first, first + len(slots)))
            for first in range(0, len(indices), len(slots))
        ]


@dataclass
class ValidationBatches:
    """Each row once, padded with blank rows. Rows and their keys do not depend on the batch size.

    Past `most_tokens`, evenly spaced rows stand for the whole. Streams are read in runs.
    """

    store: TokenStore
    layout: Layout
    batch_size: int
    most_tokens: int

    def __post_init__(self) -> None:
        self.count = self.layout.count(self.store) // self.layout.directions

    @cached_property
    def runs(self) -> list[range]:
        most_rows = max(1, self.most_tokens // self.layout.length)
        # Long enough that few rows start with an empty memory; short enough to fill a batch.
        run = min(LONGEST_RUN, -(-min(self.count, most_rows) // 16)) if self.layout.streams else 1
        total = -(-self.count // run)
        kept = total if self.count <= most_rows else min(total, max(1, most_rows // run))
        firsts = run * evenly_spaced(total, kept)
        return [range(self.count)[first : first + run] for first in firsts]

    def __iter__(self) -> Iterator[tuple[Row, np.ndarray]]:
        """Batches, each with the indices of its rows."""
        for start in range(0, len(self.runs), self.batch_size):
            runs = self.runs[start : start + self.batch_size]
            for offset in range(len(runs[0])):
                indices = [run[offset] for run in runs if offset < len(run)]
                missing = self.batch_size - len(indices)
                batch = self._read_batch(np.array(indices), continues=offset > 0)
                if missing:
                    padding = stack_rows([self.layout.blank()] * missing)
                    batch = _merge_batches(
                        [batch, padding], np.arange(self.batch_size) >= len(indices)
                    )
                yield batch, np.array(indices + [0] * missing, np.uint32)

    def _read_batch(self, indices: np.ndarray, continues: bool) -> Row:
        seeds = create_seeds((VALIDATION_SEED,), indices)
        batch = self.layout.read_batch(self.store, indices, seeds)
        return batch._replace(continues=np.full(len(indices), continues))  # type: ignore[arg-type]
