"""Sampling from a masked diffusion model: hidden tokens are revealed in a random order."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pretrax.data.examples import bucket
from pretrax.evaluation.decoding import MOST_ROWS, SHORTEST_BUCKET
from pretrax.evaluation.parallelism import BatchLayout, choose_batch_layout
from pretrax.evaluation.sampling import Sampling
from pretrax.models import Places
from pretrax.models.sharding import shard_rows
from pretrax.objectives import Targets
from pretrax.training.blueprint import Blueprint, Weights


class Denoiser:
    """With one token a round, it samples the very distribution whose likelihood the loss bounds."""

    def __init__(self, blueprint: Blueprint, weights: Weights, at_once: int = 1) -> None:
        self.blueprint, self.weights, self.at_once = blueprint, weights, at_once
        self.reach = blueprint.objective.reach

    def continuations(
        self, prompts: Sequence[Sequence[int]], tokens: int, sampling: Sampling, stops: np.ndarray
    ) -> list[list[int]]:
        """As a `Decoder`'s. What a row has no room for is written in later rows."""
        new: list[list[int]] = [[] for _ in prompts]
        waiting = list(range(len(prompts)))
        while waiting:
            layout = choose_batch_layout(self.weights, len(waiting), MOST_ROWS)
            indices = waiting[: layout.row_count]
            waiting = waiting[layout.row_count :]
            texts, sizes = [], []
            for index in indices:
                left = tokens - len(new[index])
                texts.append(
                    [*prompts[index], *new[index]][-max(self.reach - left, self.reach // 2) :]
                )
                sizes.append(min(left, self.reach - len(texts[-1])))
            written = [len(new[index]) for index in indices]
            blocks = self._blocks(layout, texts, sizes, indices, written, sampling)
            for index, block in zip(indices, blocks, strict=True):
                new[index] += block[: min(np.flatnonzero(stops[block]), default=len(block)) + 1]
            waiting += [i for i in indices if len(new[i]) < tokens and not stops[new[i][-1]]]
        return new

    def _blocks(
        self,
        layout: BatchLayout,
        texts: list[list[int]],
        sizes: list[int],
        indices: list[int],
        written: list[int],
        sampling: Sampling,
    ) -> list[list[int]]:
        ends = [len(text) + size for text, size in zip(texts, sizes, strict=True)]
        rows = layout.row_count
        width = min(self.reach, bucket(max(ends), SHORTEST_BUCKET))
        at_once = min(self.at_once, width)
        ids, real = np.zeros((rows, width), np.int32), np.zeros((rows, width), bool)
        order = np.full((rows, width + at_once), width, np.int32)
        for row, (text, end) in enumerate(zip(texts, ends, strict=True)):
            ids[row, : len(text)] = text
            ids[row, len(text) : end] = self.blueprint.objective.vocabulary.mask or 0
            rng = np.random.default_rng((int(sampling.seed), indices[row], written[row]))  # type: ignore[arg-type]
            real[row, :end], order[row, : sizes[row]] = True, rng.permutation(range(len(text), end))
        keys = np.pad(np.array([indices, written], np.int32), [(0, 0), (0, rows - len(texts))])
        with layout.use_mesh():
            filled = np.asarray(
                _denoise(self.blueprint, at_once, layout.weights, ids, real, order, *keys, sampling)
            )
        return [
            row[len(text) : end].tolist()
            for row, text, end in zip(filled, texts, ends, strict=False)
        ]


@partial(jax.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _denoise(
    blueprint: Blueprint,
    at_once: int,
    weights: Weights,
    ids: Int[Array, "rows n"],
    real: Bool[Array, "rows n"],
    order: Int[Array, "rows n+at_once"],
    indices: Int[Array, " rows"],
    written: Int[Array, " rows"],
    sampling: Sampling,
) -> Int[Array, "rows n"]:
    """`order` lists the hidden columns, and then n."""
    ids, real, order, indices, written = shard_rows((ids, real, order, indices, written))
    objective, network, (rows, width) = blueprint.objective, blueprint.bind(weights), ids.shape

    def reveal(round: Array, ids: Array) -> Array:
        columns = jax.lax.dynamic_slice_in_dim(order, round * at_once, at_once, 1)
        targets = Targets(jnp.minimum(columns, width - 1), columns, columns < width)
        states = objective.encode(network, ids, Places.in_order(width, real)).states
        logits = objective.logits(network, targets.pick(states)).reshape(rows * at_once, -1)
        places = written[:, None] + round * at_once + jnp.arange(at_once)
        allowed = logits.at[:, objective.vocabulary.mask].set(-jnp.inf)
        picked = sampling.pick(allowed, jnp.repeat(indices, at_once), places.ravel())
        return ids.at[jnp.arange(rows)[:, None], columns].set(picked.reshape(rows, -1), mode="drop")

    return jax.lax.fori_loop(0, -(-jnp.sum(order < width, 1).max() // at_once), reveal, ids)
