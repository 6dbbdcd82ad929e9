"""Beam search for an encoder-decoder, by the rules of Transformers. One beam is greedy.

A row's beams are its queries, and share its cache. Each sees only the slots of its ancestors, so
nothing is copied when beams change places.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pretrax.data.examples import bucket
from pretrax.evaluation.parallelism import choose_batch_layout
from pretrax.models import Cache, Context, Places, Source, Visibility
from pretrax.models.sharding import shard_rows
from pretrax.objectives.encoder_decoder import EncoderDecoder
from pretrax.training.blueprint import Blueprint, Weights

MOST_ROWS, MOST_SLOTS = 32, 2**14
SHORTEST_SOURCE, FIRST_CAPACITY = 16, 128
NOTHING = -1


class Found(NamedTuple):
    ids: list[int]
    score: float
    """The log-probability, over the length to the power of the penalty."""


class Beams(NamedTuple):
    step: Array
    texts: Int[Array, "rows beams 2+steps"]
    """NOTHING and the start token, then what each beam has written."""
    totals: Float[Array, "rows beams"]
    lineage: Bool[Array, "rows beams slots"]
    ended: Float[Array, "rows beams"]
    """The highest scores of texts that have ended, in order."""
    best: Int[Array, "rows 2+steps"]
    searching: Bool[Array, " rows"]
    caches: tuple[Cache, ...]


class Search(NamedTuple):
    beams: int
    penalty: float
    tokens: int
    """The most that a text may have."""

    def best(
        self, blueprint: Blueprint, weights: Weights, sources: Sequence[Sequence[int]]
    ) -> list[Found]:
        """For each source, whatever the others are.

        Time follows the cache's size, so a text is first tried with a small one.
        """
        found: dict[int, Found] = {}
        waiting, growth = sorted(range(len(sources)), key=lambda index: -len(sources[index])), 1
        while waiting:
            start = 0
            while start < len(waiting):
                longest = len(sources[waiting[start]])
                width = min(bucket(longest, SHORTEST_SOURCE), blueprint.objective.length)
                steps = min(self.tokens, growth * min(2 * width, FIRST_CAPACITY))
                max_rows = max(1, min(MOST_ROWS, MOST_SLOTS // (width + self.beams * steps)))
                layout = choose_batch_layout(weights, len(waiting), max_rows)
                rows = layout.row_count
                indices, start = waiting[start : start + rows], start + rows
                ids = np.full((rows, width), NOTHING, np.int32)
                for row, index in zip(ids, indices, strict=False):
                    row[: len(sources[index])] = sources[index]
                with layout.use_mesh():
                    results = _search(
                        blueprint, self.beams, steps, layout.weights, ids, self.penalty, self.tokens
                    )
                for index, text, score, cut in zip(indices, *jax.device_get(results), strict=False):
                    if not cut:
                        found[index] = Found(text[text != NOTHING].tolist(), float(score))
            waiting, growth = [index for index in waiting if index not in found], 4 * growth
        return [found[index] for index in range(len(sources))]


@partial(jax.jit, static_argnums=(0, 1, 2))
@jax.default_matmul_precision("highest")
def _search(
    blueprint: Blueprint,
    beams: int,
    steps: int,
    weights: Weights,
    sources: Int[Array, "rows n"],
    penalty: ArrayLike,
    most_tokens: ArrayLike,
) -> tuple[Int[Array, "rows steps"], Float[Array, " rows"], Bool[Array, " rows"]]:
    """Each row's best text and its score, and whether it needs more steps."""
    sources = shard_rows(sources)
    objective, network, (rows, width) = blueprint.objective, blueprint.bind(weights), sources.shape
    assert isinstance(objective, EncoderDecoder)
    read, slots = Places.in_order(width, sources != NOTHING), jnp.arange(steps * beams)

    def logits_of(
        state: Beams, encoded: Array | None = None
    ) -> Float[Array, "rows beams vocabulary"]:
        here = Places(jnp.full((1, beams), state.step), jnp.ones((rows, beams), jnp.int32))
        queries = here._replace(documents=None)
        keys = Places(slots[None] // beams)
        visibility = Visibility(queries, keys, causal=True, allowed=state.lineage)
        before, last = state.texts[..., state.step], state.texts[..., state.step + 1]
        source, context = Source(encoded, Visibility(here, read)), Context.inference()
        return network.token_logits(
            objective.decode(network, last, visibility, source, context, state.caches, before)
        )

    def own_slots(step: Array | int) -> Bool[Array, "beams slots"]:
        return slots == step * beams + jnp.arange(beams)[:, None]

    def pick(values: Array, indices: Int[Array, "rows k"]) -> Array:
        return values[jnp.arange(rows)[:, None], indices]

    def advance(state: Beams) -> Beams:
        length = state.step + 1
        totals = state.totals[..., None] + jax.nn.log_softmax(logits_of(state))
        # At most half of these end in EOS, so enough go on.
        top, places = jax.lax.top_k(totals.reshape(rows, -1), 2 * beams)
        parents, tokens = jnp.divmod(places, totals.shape[-1])
        texts = pick(state.texts, parents).at[..., length + 1].set(tokens)
        ends = (tokens == objective.vocabulary.eos) | (length >= most_tokens)

        counted = ends & (jnp.arange(2 * beams) < beams) & state.searching[:, None]
        scores = jnp.where(counted, top / length**penalty, -jnp.inf)
        ended, ranking = jax.lax.top_k(
            jnp.hstack([state.ended[:, :1], scores, state.ended[:, 1:]]), beams
        )
        best = pick(jnp.hstack([state.best[:, None], texts]), ranking[:, :1])[:, 0]

        totals, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, top), beams)
        searching = state.searching & (totals[:, 0] / length**penalty > ended[:, -1])
        lineage = pick(state.lineage, pick(parents, kept)) | own_slots(length)
        return Beams(
            length, pick(texts, kept), totals, lineage, ended, best, searching, state.caches
        )

    def start() -> Beams:
        model, nowhere = objective.model, jnp.full((rows, beams), -jnp.inf, jnp.float32)
        texts = (
            jnp.full((rows, beams, 2 + steps), NOTHING, jnp.int32).at[..., 1].set(objective.start)
        )
        layers = range(model.decoder_layers or model.layers)
        caches = tuple(Cache.empty(model, rows, len(slots), width) for _ in layers)
        lineage, searching = jnp.tile(own_slots(0), (rows, 1, 1)), sources[:, 0] != NOTHING
        return Beams(
            jnp.int32(0),
            texts,
            nowhere.at[:, 0].set(0),
            lineage,
            nowhere,
            texts[:, 0],
            searching,
            caches,
        )

    # Of this pass, only the source's keys and values are used, and the compiler drops the rest.
    state, primed = start(), start()
    logits_of(primed, objective.encode(network, jnp.maximum(sources, 0), read).states)
    for cache, filled in zip(state.caches, primed.caches, strict=True):
        cache.source = filled.source
    state = jax.lax.while_loop(lambda s: s.searching.any() & (s.step < steps), advance, state)
    return state.best[:, 2:], state.ended[:, 0], state.searching
