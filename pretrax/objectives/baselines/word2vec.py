"""Skip-gram and CBOW with negative sampling (Mikolov et al., 2013).

A row is cut into blocks, which windows do not cross. A block's words share their negatives, so all
of its scores are one matrix product. Where the paper draws a radius, each distance gets the chance
of lying within it as its weight.
"""

from abc import abstractmethod

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from pydantic import PositiveFloat, PositiveInt

from pretrax.data.examples import bucket
from pretrax.data.layouts import Layout, Row
from pretrax.data.word_rows import Subsampled
from pretrax.errors import PretraxError
from pretrax.models import Weight
from pretrax.objectives.base import Counts
from pretrax.objectives.baselines.vectors import VECTORS, ByLookups
from pretrax.settings import Settings

CONTEXTS = "heads.contexts"


class Word2VecSettings(Settings):
    window: PositiveInt = 5
    """The greatest distance between a word and its context."""
    negatives: PositiveInt = 5
    """Negatives for each prediction, drawn in proportion to their counts to the power of 0.75."""
    drawn: PositiveInt = 32
    """Words that are drawn for a block. Between them, they have the weight of `negatives`."""
    subsampling: PositiveFloat | None = 1e-3
    """A word with a greater share of the text than about this is thinned out. None: keep all."""


class Word2Vec(ByLookups):
    settings: Word2VecSettings

    @property
    def block(self) -> int:
        return min(self.length, bucket(6 * self.settings.window))

    def check(self) -> None:
        if self.length % self.block:
            raise PretraxError(f"With this window, data.length must be a multiple of {self.block}.")

    def layout(self) -> Layout:
        drawn = self.length // self.block * self.settings.drawn
        return Subsampled(self.vocabulary, self.length, self.settings.subsampling, drawn)

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        return {"contexts": Weight(jnp.zeros((self.vocabulary.size, self.model.width)), "head")}

    def nearness(self, row: Row) -> Float[Array, "blocks block block"]:
        distances, window = (
            abs(np.arange(self.block)[:, None] - np.arange(self.block)),
            self.settings.window,
        )
        chances = (distances > 0) * np.maximum(window + 1 - distances, 0) / window
        documents = row.documents.reshape(-1, self.block, 1)
        return jnp.where((documents == documents.mT) & (documents != 0), chances, 0)

    @abstractmethod
    def predictions(
        self, nearness: Float[Array, "blocks block block"]
    ) -> Float[Array, "blocks block"]:
        """How many each word makes."""

    def prepare(self, row: Row, key: Array) -> tuple[Row, Counts]:
        return row, {"pairs": self.predictions(self.nearness(row)).sum()}

    def lookups(self, row: Row) -> dict[str, Int[Array, "..."]]:
        words = row.tokens.reshape(-1, self.block)
        return {VECTORS: words, CONTEXTS: jnp.hstack([words, row.extras.reshape(len(words), -1)])}

    def negative_loss(self, scores: Float[Array, "blocks block drawn"], nearness: Array) -> Array:
        weights = self.predictions(nearness) * self.settings.negatives / self.settings.drawn
        return jnp.sum(weights[..., None] * jax.nn.softplus(scores))


class SkipGram(Word2Vec):
    """Each word predicts the words near it."""

    def predictions(self, nearness: Array) -> Array:
        return nearness.sum(-1)

    def row_loss(self, found: dict[str, Array], row: Row) -> Array:
        nearness = self.nearness(row)
        near, drawn = jnp.split(jnp.matmul(found[VECTORS], found[CONTEXTS].mT), [self.block], -1)
        return jnp.sum(nearness * jax.nn.softplus(-near)) + self.negative_loss(drawn, nearness)


class ContinuousBag(Word2Vec):
    """The mean of the words near each word predicts it."""

    def predictions(self, nearness: Array) -> Array:
        return nearness.sum(-1) > 0

    def row_loss(self, found: dict[str, Array], row: Row) -> Array:
        nearness = self.nearness(row)
        means = jnp.matmul(
            nearness / jnp.maximum(nearness.sum(-1, keepdims=True), 1e-6), found[VECTORS]
        )
        own, drawn = jnp.split(found[CONTEXTS], [self.block], 1)
        positive = self.predictions(nearness) * jax.nn.softplus(-jnp.sum(means * own, -1))
        return positive.sum() + self.negative_loss(jnp.matmul(means, drawn.mT), nearness)
