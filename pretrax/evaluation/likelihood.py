"""Perplexity and bits per byte of held-out text.

Each document is read by itself. Its tokens are scored, and the EOS that closes it is not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import jax
import numpy as np

from pretrax.data.examples import Example
from pretrax.data.layouts import stack_rows
from pretrax.data.spacing import spread_over
from pretrax.data.store import TokenStore
from pretrax.evaluation.parallelism import choose_batch_layout
from pretrax.evaluation.scores import Score, by_owner
from pretrax.evaluation.scoring import Scorer
from pretrax.models import Context
from pretrax.models.local_init import GOLDEN_RATIO
from pretrax.models.sharding import shard_rows
from pretrax.objectives import Row, tallies
from pretrax.training.blueprint import Blueprint, Weights

MOST_TOKENS = 500_000
STRETCHES = 32
"""A text that is too long is sampled in at least this many places."""
LANES = 8
MOST_DRAWS = 64


class Stretch(NamedTuple):
    document: int
    ids: Any
    """From the document's start."""
    first: int
    """The tokens before this one are only context."""


def likelihood(scorer: Scorer, store: TokenStore, most_tokens: int, by_memory: bool) -> list[Score]:
    """`most_tokens` is how many are scored or, where each needs a pass of its own, read."""
    objective = scorer.reader.objective
    details: dict[str, Any] = {"window": scorer.window}
    if scorer.kind == "pseudo_likelihood":
        sums, owners = _hidden_tokens(scorer, store, max(1, most_tokens // scorer.window))
    elif scorer.kind != "likelihood":
        return [Score.inapplicable("perplexity", "This objective gives text no probability.")]
    elif by_memory:
        sums, owners = _with_memory(scorer, stretches(store, most_tokens, objective.length))
        details = {"memory": True}
    else:
        sums, owners = scorer.read(
            (stretch.document, example)
            for stretch in stretches(store, most_tokens, scorer.stride)
            for example in scorer.examples(stretch.ids, stretch.first)
        )
        details["stride"] = scorer.stride

    tokens = len(store.tokens) - (len(store.documents) - 1)
    details |= {"of_tokens": tokens, "unknown_tokens": store.unknown_tokens}
    size, per_byte = objective.vocabulary.size, tokens / store.text_bytes / np.log(2)

    def scores(name: str, sums: np.ndarray, owners: np.ndarray) -> list[Score]:
        perplexity = tallies.perplexity(
            name.format("perplexity"), by_owner(sums * [-1, 1], owners), size
        )
        bits = replace(
            perplexity,
            metric=name.format("bits_per_byte"),
            chance=np.log(size) * per_byte,
            reduce=lambda sums: tallies.ratio(sums) * per_byte,
        )
        return [Score.of(tally, **details) for tally in (perplexity, bits)]

    bounds = scores("{}_bound", *bound(scorer, store, most_tokens)) if objective.any_order else []
    return scores("{}" if scorer.kind == "likelihood" else "pseudo_{}", sums, owners) + bounds


def bound(scorer: Scorer, store: TokenStore, most_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Diffusion's lower bound on each window's log-likelihood, and its tokens; and its document.

    A short text is read several times. The shares that are hidden cover 0 to 1 evenly.
    """
    room, rng = scorer.room, np.random.default_rng(0)
    windows = [
        (stretch.document, stretch.ids[start : start + room])
        for stretch in stretches(store, most_tokens, room)
        for start in range(stretch.first, len(stretch.ids), room)
    ]
    sizes = np.array([len(ids) for _, ids in windows])
    draws = int(np.clip(most_tokens // sizes.sum(), 1, MOST_DRAWS))
    offsets = (0.5 + GOLDEN_RATIO * np.arange(len(windows))) % 1
    counts = 1 + (sizes[:, None] * (np.arange(draws) + offsets[:, None]) / draws).astype(int)

    def hiding(ids: np.ndarray, count: int) -> Example:
        example, start = scorer.frame.around(ids.tolist())
        return example.marked(start + rng.choice(len(ids), count, replace=False))

    sums, _ = scorer.read(
        (0, hiding(ids, k)) for (_, ids), each in zip(windows, counts, strict=True) for k in each
    )
    means = (sums[:, 0] / sums[:, 1]).reshape(-1, draws).mean(1)
    return np.c_[means * sizes, sizes], np.array([document for document, _ in windows])


def stretches(store: TokenStore, most_tokens: int, unit: int) -> list[Stretch]:
    """The documents or, if they are too long, evenly spaced parts that are multiples of `unit`."""
    starts, sizes = store.documents[:-1], np.diff(store.documents) - 1
    total = int(sizes.sum())
    size = total if total <= most_tokens else unit * max(1, most_tokens // STRETCHES // unit)
    counts = -(-sizes // size)
    owners, places = spread_over(counts, max(1, int(counts.sum()) * most_tokens // total))
    return [
        Stretch(owner, store.tokens[starts[owner] :][: min(first + size, sizes[owner])], first)
        for owner, first in zip(owners, places * size, strict=True)
    ]


def _hidden_tokens(scorer: Scorer, store: TokenStore, most: int) -> tuple[np.ndarray, np.ndarray]:
    owners, places = spread_over(np.diff(store.documents) - 1, most)  # never an EOS

    def document(owner: int) -> Any:
        return store.tokens[store.documents[owner] : store.documents[owner + 1] - 1]

    return scorer.read(
        (owner, example)
        for owner, target in zip(owners, places, strict=True)
        for example in scorer.hidden(document(owner), [target])
    )


def _with_memory(scorer: Scorer, texts: Sequence[Stretch]) -> tuple[np.ndarray, np.ndarray]:
    """Through the objective's own loss and carry, with a document at a time in each lane."""
    reader = scorer.reader
    objective, blank = reader.objective, reader.objective.blank()
    length = objective.length
    warm_up = objective.model.layers * -(-objective.reach // length) * length

    def generate_rows(text_index: int) -> Iterator[tuple[int, Row]]:
        """Yield each row of a text with `text_index`, or with -1 if it only fills the memory."""
        text = texts[text_index]
        begin = max(0, text.first - warm_up)
        for start in range(begin, len(text.ids), length):
            before = text.ids[start - 1 : start] if start else scorer.frame.opening
            ids = np.append(before, text.ids[start : start + length])
            tokens, documents = np.pad(
                np.array([ids, np.ones_like(ids)], np.int32), [(0, 0), (0, length + 1 - len(ids))]
            )
            row = blank._replace(tokens=tokens, documents=documents, continues=start > begin)
            yield text_index if start >= text.first else -1, row

    layout = choose_batch_layout(reader.weights, len(texts), LANES)
    lanes = _assign_batch_slots(texts, layout.row_count, length)
    streams = (chain.from_iterable(map(generate_rows, lane)) for lane in lanes)
    results = []
    text_indices = []
    with layout.use_mesh():
        carry = _create_carry(reader.blueprint, len(lanes))
        for step in zip_longest(*streams, fillvalue=(-1, blank)):
            rows = stack_rows([row for _, row in step])
            sums, carry = _segment(reader.blueprint, layout.weights, rows, carry)
            results.append(sums)
            text_indices += [text_index for text_index, _ in step]
    # The bootstrap depends on the order of the rows, which must not depend on the lane count.
    order = np.argsort(text_indices, kind="stable")[text_indices.count(-1) :]
    documents = np.array([texts[text_indices[index]].document for index in order])
    return np.vstack(jax.device_get(results), dtype=float)[order], documents


def _assign_batch_slots(
    texts: Sequence[Stretch], slot_count: int, row_length: int
) -> list[list[int]]:
    """Return the indices into `texts` for each lane, so that the lanes have similar lengths."""
    token_counts = [len(text.ids) - text.first for text in texts]
    lanes: list[list[int]] = [[] for _ in range(slot_count)]
    loads = np.zeros(slot_count)
    for text_index in sorted(range(len(texts)), key=lambda index: -token_counts[index]):
        lane_index = loads.argmin()
        lanes[lane_index].append(text_index)
        loads[lane_index] += token_counts[text_index] + row_length / 2
    return lanes


@partial(jax.jit, static_argnums=(0, 1))
def _create_carry(blueprint: Blueprint, row_count: int) -> Any:
    return shard_rows(blueprint.objective.initial_carry(row_count, training=False))


@partial(jax.jit, static_argnums=0)
def _segment(blueprint: Blueprint, weights: Weights, rows: Row, carry: Any) -> tuple[Any, Any]:
    objective = blueprint.objective
    batch, counts = jax.vmap(objective.prepare, (0, None))(shard_rows(rows), jax.random.key(0))
    with jax.default_matmul_precision("highest"):
        outcome = objective.loss(blueprint.bind(weights), batch, carry, Context.inference())
    sums = jax.numpy.stack([-outcome.sums["tokens"], counts["tokens"]], axis=1)
    return shard_rows((sums, outcome.carry))
