"""What the methods with one vector a token share."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pretrax.data.layouts import Row
from pretrax.errors import PretraxError
from pretrax.models import Context, Encoded, Weight
from pretrax.objectives.base import Network, Objective, Outcome

VECTORS = "backbone.vectors"


class VectorTable(nnx.Module):
    def __init__(self, vectors: Float[Array, "vocabulary width"]) -> None:
        self.vectors = Weight(vectors, "embedding")

    def __call__(self, ids: Int[Array, "rows n"], *unused: Any) -> Encoded:
        states = self.vectors[ids]
        return Encoded(states, states[None][:0])


class WordVectors(Objective):
    own_backbone = True
    budget_apart = True

    @property
    def states(self) -> tuple[int, int]:
        return 0, self.model.width

    def small_vectors(self, rngs: nnx.Rngs) -> Float[Array, "vocabulary width"]:
        shape = self.vocabulary.size, self.model.width
        return (jax.random.uniform(rngs.params(), shape) - 0.5) / self.model.width

    def backbone(self, rngs: nnx.Rngs) -> Any:
        return VectorTable(self.small_vectors(rngs))

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        return {}

    def logits(self, network: Network, states: Array) -> Array:
        raise PretraxError("Word vectors have no logits. Use embed, or export them with --vectors.")


class ByLookups(WordVectors):
    """Its loss reads a few entries of each table, so a step need not touch the rest."""

    @abstractmethod
    def lookups(self, row: Row) -> dict[str, Int[Array, "..."]]:
        """The entries that one row reads, by the name of their table."""

    @abstractmethod
    def row_loss(self, found: dict[str, Float[Array, "... width"]], row: Row) -> Float[Array, ""]:
        """The sum of the term "pairs", from those entries."""

    def loss(self, network: Network, batch: Row, carry: None, context: Context) -> Outcome:
        backbone: Any = network.backbone
        tables = {VECTORS: backbone.vectors} | {f"heads.{n}": w for n, w in network.heads.items()}

        def of_row(row: Row) -> Array:
            found = {
                name: jnp.asarray(tables[name][...])[ids] for name, ids in self.lookups(row).items()
            }
            return self.row_loss(found, row)

        return Outcome({"pairs": jax.vmap(of_row)(batch)})
