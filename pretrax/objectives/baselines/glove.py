"""GloVe (Pennington et al., 2014): products of vectors fit the logs of co-occurrence counts."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int
from pydantic import PositiveFloat, PositiveInt

from pretrax.data.cooccurrence import Cooccurrences
from pretrax.data.layouts import Layout, Row
from pretrax.models import Weight
from pretrax.objectives.base import Counts, Network
from pretrax.objectives.baselines.vectors import VECTORS, ByLookups, VectorTable
from pretrax.settings import Settings


class GloveSettings(Settings):
    window: PositiveInt = 10
    """The greatest distance between a word and its context."""
    x_max: PositiveFloat = 100.0
    """A pair with a lower count than this weighs less, by that share to the power of 0.75."""


class Glove(ByLookups):
    settings: GloveSettings

    def layout(self) -> Layout:
        return Cooccurrences(self.vocabulary, self.length, self.settings.window)

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        biases = (Weight(jnp.zeros((self.vocabulary.size, 1)), "bias") for _ in range(2))
        named = dict(zip(("word_biases", "context_biases"), biases, strict=True))
        return {"contexts": Weight(self.small_vectors(rngs), "head"), **named}

    def downstream(self, network: Network) -> Network:
        words: Any = network.backbone
        summed: Any = VectorTable(words.vectors[...] + network.heads["contexts"][...])
        return Network(summed, {})

    def prepare(self, row: Row, key: Array) -> tuple[Row, Counts]:
        return row, {"pairs": row.documents.sum()}

    def lookups(self, row: Row) -> dict[str, Int[Array, "..."]]:
        words, contexts = row.tokens, row.extras[0].astype(jnp.int32)
        return {
            VECTORS: words,
            "heads.word_biases": words,
            "heads.contexts": contexts,
            "heads.context_biases": contexts,
        }

    def row_loss(self, found: dict[str, Array], row: Row) -> Array:
        counts, biases = row.extras[1], found["heads.word_biases"] + found["heads.context_biases"]
        products = jnp.einsum("nw,nw->n", found[VECTORS], found["heads.contexts"])
        weights = row.documents * jnp.minimum(counts / self.settings.x_max, 1) ** 0.75
        return jnp.sum(0.5 * weights * (products + biases[:, 0] - jnp.log(counts)) ** 2)
