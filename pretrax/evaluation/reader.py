"""Runs a model over examples of any number and length, in a few shapes."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from pretrax.data.examples import Example, ExampleRows, bucket, pack
from pretrax.errors import Diverged
from pretrax.evaluation.parallelism import BatchLayout, choose_batch_layout
from pretrax.models.sharding import shard_rows
from pretrax.objectives import Network, Targets
from pretrax.training.blueprint import Blueprint, Weights

Readout = Callable[[Any, Network, ExampleRows, Targets], Float[Array, "rows slots ..."]]
"""From the objective, its network and some rows to an output at each mark."""

SHORTEST_ROW = 64
TOKENS_PACKED_AT_ONCE = 1 << 20


class Reader:
    def __init__(
        self, blueprint: Blueprint, weights: Weights, batch_tokens: int | None = None
    ) -> None:
        """Run on the devices that hold `weights`, with `batch_tokens` for each shard of a batch."""
        self.blueprint, self.objective, self.weights = blueprint, blueprint.objective, weights
        self.batch_tokens = batch_tokens or (1024 if jax.default_backend() == "cpu" else 8192)

    def read(
        self, readout: Readout, examples: Iterable[Example]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each example's index and the outputs at its marks, in no particular order."""
        running = None
        for layout, batch, targets, owners in self._batches(examples):
            # One batch ahead, so that the device does not wait for the host.
            with layout.use_mesh():
                started = _apply(self.blueprint, readout, layout.weights, batch, targets), owners
            yield from _dealt_out(*running) if running else ()
            running = started
        yield from _dealt_out(*running) if running else ()

    def in_order(self, readout: Readout, examples: Iterable[Example]) -> list[np.ndarray]:
        outputs = dict(self.read(readout, examples))
        return [outputs[index] for index in range(len(outputs))]

    def choose_layout(self, row_count: int, length: int) -> BatchLayout:
        """Return the layout of the batches for `row_count` rows of `length` tokens."""
        return choose_batch_layout(self.weights, row_count, max(1, self.batch_tokens // length))

    def _batches(
        self, examples: Iterable[Example]
    ) -> Iterator[tuple[BatchLayout, ExampleRows, Targets, list]]:
        first = 0
        for chunk in _chunks(examples):
            sizes = [len(e.tokens) for e in chunk]
            marks = [int(e.marks.sum()) for e in chunk]
            length = bucket(max(sizes), SHORTEST_ROW)
            packed = pack(sizes, length)
            slots = bucket(max(sum(marks[i] for i in row) for row in packed), least=4)
            layout = self.choose_layout(len(packed), length)
            rows = layout.row_count
            for start in range(0, len(packed), rows):
                part = packed[start : start + rows]
                batch = ExampleRows.of([[chunk[i] for i in row] for row in part], rows, length)
                owners = [[(first + i, marks[i]) for i in row] for row in part]
                yield layout, batch, _marked(batch, slots), owners
            first += len(chunk)


def deduplicated(keys: Iterable[Hashable]) -> tuple[list[Any], list[int]]:
    """The distinct keys, and each key's place among them. Read once, equal texts tie exactly."""
    places: dict[Hashable, int] = {}
    order = [places.setdefault(key, len(places)) for key in keys]
    return list(places), order


def _marked(rows: ExampleRows, slots: int) -> Targets:
    marks = np.asarray(rows.marks)
    columns = np.argsort(~marks, axis=1, stable=True)[:, :slots].astype(np.int32)
    picked = np.arange(len(marks))[:, None], columns
    return Targets._make((columns, rows.tokens[picked], marks[picked].astype(np.float32)))


@partial(jax.jit, static_argnums=(0, 1))
def _apply(
    blueprint: Blueprint, readout: Readout, weights: Weights, rows: ExampleRows, targets: Targets
) -> Array:
    with jax.default_matmul_precision("highest"):  # a GPU's default rounds float32 to 10 bits
        rows, targets = shard_rows((rows, targets))
        return shard_rows(readout(blueprint.objective, blueprint.bind(weights), rows, targets))


def _chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    chunk, tokens = [], 0
    for example in examples:
        chunk.append(example)
        tokens += len(example.tokens)
        if tokens >= TOKENS_PACKED_AT_ONCE:
            yield chunk
            chunk, tokens = [], 0
    if chunk:
        yield chunk


def _dealt_out(
    outputs: Array, owners: list[list[tuple[int, int]]]
) -> Iterator[tuple[int, np.ndarray]]:
    for row, examples in zip(np.asarray(outputs), owners, strict=False):
        if np.isnan(row[: sum(marks for _, marks in examples)]).any():
            raise Diverged("The model's outputs are not numbers. Train it at a lower rate.")
        start = 0
        for index, marks in examples:
            yield index, row[start : start + marks]
            start += marks
