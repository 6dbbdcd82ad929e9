"""Permutation language modelling with two-stream attention: XLNet (Yang et al., 2019).

Tokens never move. A factorization order only gives each token a rank, and ranks say who sees whom.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from pydantic import NonNegativeInt, PositiveInt, model_validator

from pretrax.data.layouts import Layout, Packed, Row, Stream
from pretrax.data.pairs import Pairs, ReusedPairs
from pretrax.errors import PretraxError
from pretrax.models import Context, Encoded, Memory, Places, Visibility, Weight
from pretrax.models.layers import initial
from pretrax.models.local_init import with_shared_feature
from pretrax.objectives.base import Counts, Network, Objective, Outcome, Scoring, Task, View
from pretrax.objectives.selection import budget, choose_spans, slots
from pretrax.objectives.targets import Targets
from pretrax.settings import PositiveShare, Settings


class PermutationSettings(Settings):
    rate: PositiveShare = 1 / 6
    """Partial prediction: the share of tokens that come last in the order and are predicted."""
    max_span: PositiveInt = 5
    """Targets come in spans of n tokens up to this, with p(n) proportional to 1/n."""
    memory: NonNegativeInt = 0
    """Earlier tokens that each layer remembers."""
    pairs: bool = False
    """End rows with A [SEP] B [SEP] [CLS]. With memory, reused text fills their first half."""
    both_directions: bool = False
    """Read half of the streams backward, so that their memory holds later text."""

    @model_validator(mode="after")
    def _check_directions(self) -> Self:
        if self.both_directions and not (self.memory and self.pairs):
            raise PretraxError(
                "objective.both_directions needs objective.memory and objective.pairs. "
                "Set it to False."
            )
        return self


class Permuted(NamedTuple):
    row: Row
    ranks: Int[Array, "*rows n"]
    """Places in the factorization order. Tokens that are only context share the first."""
    targets: Targets


class PermutationLM(Objective):
    settings: PermutationSettings

    @property
    def reused(self) -> int:
        """How many of a row's first tokens go into memory."""
        halved = self.settings.pairs and self.settings.memory
        return self.length // 2 if halved else self.length

    @property
    def task(self) -> Task:
        return "permutation"

    def check(self) -> None:
        if self.settings.memory:
            self.require_relative_positions("objective.memory")
        if self.settings.pairs and self.length < 10:
            raise PretraxError("objective.pairs needs a data.length of at least 10.")

    def layout(self) -> Layout:
        settings, vocabulary, length = self.settings, self.vocabulary, self.length
        if not settings.pairs:
            return Stream(vocabulary, length) if settings.memory else Packed(vocabulary, length)
        if not settings.memory:
            return Pairs(vocabulary, length, "nsp", cls_last=True)
        return ReusedPairs(vocabulary, length, self.reused, settings.both_directions)

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        vector = initial(self.model, (self.model.table_width,), rngs)
        query = Weight(with_shared_feature(self.model, vector), "embedding")
        return super().heads(rngs) | {"query": query}

    def initial_carry(self, rows: int, training: bool) -> Memory:
        return Memory.empty(self.model, rows, self.settings.memory)

    def prepare(self, row: Row, key: Array) -> tuple[Permuted, Counts]:
        span_key, order_key = jax.random.split(key)
        rate, length, eligible = self.settings.rate, len(row.tokens), self.eligible(row)
        count = budget(rate, eligible)
        chosen = choose_spans(span_key, eligible, count, rate, self.settings.max_span)
        targets = Targets.where(chosen, row.tokens, slots(rate, length))
        order = jax.random.permutation(order_key, length)
        ranks = jnp.where(chosen | self._markers(row.tokens), 1 + order, 0)
        # Reused text must not see the rest of the row, which the next row predicts from memory.
        ranks += (length + 1) * (jnp.arange(length) >= self.reused)
        return Permuted(row, ranks, targets), {"tokens": targets.weights.sum()}

    def _markers(self, ids: Int[Array, "*rows n"]) -> Bool[Array, "*rows n"]:
        """[SEP] and [CLS] take a place in the order, like targets, but are not predicted."""
        return (ids == self.vocabulary.sep) | (ids == self.vocabulary.cls)

    def view(self, row: Row, example: Permuted) -> View:
        return View(row.tokens, example.targets, example.ranks)

    def loss(self, network: Network, batch: Permuted, carry: Memory, context: Context) -> Outcome:
        row, targets = batch.row, batch.targets
        length, real = row.tokens.shape[1], jnp.minimum(row.documents, 1)
        memory = carry.cleared(~row.continues)
        direction = jnp.where(row.backward, -1, 1)[:, None] if self.settings.both_directions else 1

        content = Places(direction * jnp.arange(length)[None], real, batch.ranks, row.segments)
        first = jnp.zeros_like(memory.documents)
        remembered = Places(direction * memory.places().positions, memory.documents, first, first)
        keys = remembered.then(content)
        encoded = two_streams(network, row.tokens, content, keys, targets, context, memory)

        sums, accuracy = network.token_loss(encoded.states, targets)
        carry = memory.extended(encoded, real[:, : self.reused])
        return Outcome({"tokens": sums}, {"accuracy": accuracy}, carry)

    def scoring(self, network: Network) -> Scoring:
        return "pseudo_likelihood"

    def target_logits(
        self, network: Network, ids: Int[Array, "rows n"], places: Places, targets: Targets
    ) -> Float[Array, "rows slots vocabulary"]:
        """The targets come last in the order, all at once, so that none sees another."""
        content = places._replace(
            ranks=jnp.where(targets.chosen(ids.shape[1]), 2, self._markers(ids))
        )
        encoded = two_streams(network, ids, content, content, targets, Context.inference())
        return network.token_logits(encoded.states)


def two_streams(
    network: Network,
    ids: Int[Array, "rows n"],
    content: Places,
    keys: Places,
    targets: Targets,
    context: Context,
    memory: Memory | None = None,
) -> Encoded:
    """The content stream h and, after it in each row, the query stream g at the targets.

    The final states are g's alone. With a `memory`, even an empty one, a row is one text.
    """
    assert content.ranks is not None
    # One rank lower, a query sees all that its token's content does but the token itself.
    query = content._replace(ranks=content.ranks - 1).at(targets.columns)
    visibility = Visibility(content.then(query), keys, consecutive_keys=memory is not None)
    backbone = network.backbone

    h = backbone.embeddings(ids, content, context)
    g = jnp.broadcast_to(network.heads["query"][...], (*targets.ids.shape, h.shape[-1]))
    g = backbone.embeddings.place(g, query, context)
    both, embedded = jnp.concatenate([h, g], axis=1), backbone.embeddings.for_values(ids)
    at = jnp.arange(ids.shape[1], both.shape[1])[None]
    return backbone.encoder(both, visibility, context, memory, embedded, at=at)
