"""Continuing prompts with a causal model: one jitted loop over a key-value cache."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pretrax.data.examples import bucket
from pretrax.evaluation.parallelism import choose_batch_layout, count_cacheable_rows
from pretrax.evaluation.sampling import Sampling
from pretrax.models import Cache, Context, Places, Visibility
from pretrax.models.sharding import shard_rows
from pretrax.training.blueprint import Blueprint, Weights

MOST_ROWS = 32
SHORTEST_BUCKET = 16
NOTHING = -1


class Round(NamedTuple):
    """What the rows need to go on until they end, or their context is full."""

    prompts: Int[np.ndarray, "rows n"]
    """Padded on the left, so that all rows write to the same slot of the cache."""
    sizes: Int[np.ndarray, " rows"]
    budgets: Int[np.ndarray, " rows"]
    indices: Int[np.ndarray, " rows"]
    written: Int[np.ndarray, " rows"]
    """With `indices`, these key the noise, so a row's sample does not depend on its neighbours."""


class Decoder:
    def __init__(self, blueprint: Blueprint, weights: Weights) -> None:
        self.blueprint, self.reach = blueprint, blueprint.objective.reach
        self.weights = blueprint.unstack(weights, always=True)

    def continuations(
        self, prompts: Sequence[Sequence[int]], tokens: int, sampling: Sampling, stops: np.ndarray
    ) -> list[list[int]]:
        """Up to `tokens` ids for each prompt, as far as the first for which `stops` is true.

        When a row's context is full, it goes on from the last half of that.
        """
        texts = [list(prompt) for prompt in prompts]
        written = np.zeros(len(texts), int)
        waiting = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        while waiting:
            candidates = waiting[: MOST_ROWS * jax.local_device_count()]
            context_length = max(len(texts[index]) for index in candidates)
            max_rows = self._count_rows_per_device(context_length, tokens)
            layout = choose_batch_layout(self.weights, len(waiting), max_rows)
            indices = waiting[: layout.row_count]
            waiting = waiting[layout.row_count :]
            contexts = [
                texts[i][-(self.reach // 2 if written[i] else self.reach) :] for i in indices
            ]
            batch = self._round(contexts, indices, written[indices], tokens, layout.row_count)
            steps = bucket(int(batch.budgets.max()), SHORTEST_BUCKET)
            with layout.use_mesh():
                new = _decode(self.blueprint, steps, layout.weights, batch, sampling, stops)
            for index, row in zip(indices, np.asarray(new), strict=False):
                texts[index] += row[row != NOTHING].tolist()
                written[index] = len(texts[index]) - len(prompts[index])
            waiting += [i for i in indices if written[i] < tokens and not stops[texts[i][-1]]]
        return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]

    def _count_rows_per_device(self, context_length: int, token_count: int) -> int:
        """Return the most rows whose KV caches fit, for `token_count` tokens after the context."""
        prompt_slots = min(bucket(context_length, SHORTEST_BUCKET), self.reach)
        new_slots = bucket(min(token_count, self.reach), SHORTEST_BUCKET)
        row_count = count_cacheable_rows(self.blueprint, self.weights, prompt_slots + new_slots)
        return min(MOST_ROWS, row_count)

    def _round(
        self,
        contexts: list[list[int]],
        indices: list[int],
        written: np.ndarray,
        tokens: int,
        row_count: int,
    ) -> Round:
        sizes = np.array(list(map(len, contexts)))
        width = min(bucket(int(sizes.max()), SHORTEST_BUCKET), self.reach)
        prompts = np.array([[0] * (width - len(context)) + context for context in contexts])
        budgets = np.minimum(tokens - written, self.reach + 1 - sizes)
        spare = [(0, row_count - len(contexts)), (0, 0)]
        fields = (prompts, sizes, budgets, np.array(indices), written)
        return Round._make(np.pad(x, spare[: x.ndim]).astype(np.int32) for x in fields)


@partial(jax.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _decode(
    blueprint: Blueprint,
    steps: int,
    weights: Weights,
    batch: Round,
    sampling: Sampling,
    stops: Bool[Array, " vocabulary"],
) -> Int[Array, "rows steps"]:
    batch = shard_rows(batch)
    objective, (rows, width) = blueprint.objective, batch.prompts.shape
    network = objective.downstream(blueprint.bind(weights))
    positions = jnp.arange(width + steps) - (width - batch.sizes)[:, None]
    # Slots that are not yet written lie in the future, so causality hides them.
    slots = Places(jnp.maximum(positions, 0), (positions >= 0).astype(jnp.int32))
    if objective.reads_prompt_whole:
        slots = slots._replace(ranks=jnp.maximum(positions, batch.sizes[:, None] - 1))

    prompt_ids = jnp.where(positions[:, :width] >= 0, batch.prompts, NOTHING)

    def after(
        ids: Array,
        caches: tuple[Cache, ...],
        step: Array | int,
        new: Array,
        before: Array | None = None,
    ) -> Array:
        """Reads `ids` into the caches, and picks the token that follows them."""
        queries = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, caches[0].filled, ids.shape[1], axis=1), slots
        )
        visibility = Visibility(queries, slots, causal=not objective.reads_prompt_whole)
        states = network.backbone(ids, visibility, Context.inference(), caches, before).states
        logits = objective.logits(network, states[:, -1])
        logits = sampling.penalize_repeats(logits, jnp.hstack([prompt_ids, new]))
        return sampling.pick(logits, batch.indices, batch.written + step)

    def going(step: Array | int, new: Array) -> Bool[Array, " rows"]:
        last = new[:, step - 1]
        return (last != NOTHING) & ~stops[last] & (step < batch.budgets)

    def advance(state: tuple) -> tuple:
        step, new, caches = state
        text = jnp.maximum(jnp.hstack([batch.prompts[:, -1:], new]), 0)
        picked = after(text[:, step, None], caches, step, new, before=text[:, step - 1, None])
        return step + 1, new.at[:, step].set(jnp.where(going(step, new), picked, NOTHING)), caches

    model = objective.model
    caches = tuple(Cache.empty(model, rows, width + steps) for _ in range(model.layers))
    new = jnp.full((rows, steps), NOTHING)
    new = new.at[:, 0].set(after(jnp.asarray(batch.prompts), caches, 0, new))
    return jax.lax.while_loop(lambda state: going(*state[:2]).any(), advance, (1, new, caches))[1]
