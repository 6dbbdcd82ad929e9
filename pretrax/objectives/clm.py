"""Causal language modelling: predict each next token (Radford et al., 2018)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pretrax.data.framing import Framing
from pretrax.data.layouts import Layout, Packed, Row
from pretrax.models import Context, Places, Visibility
from pretrax.models.visibility import positions_within
from pretrax.objectives.base import Counts, Network, Objective, Outcome, Task
from pretrax.objectives.targets import Targets
from pretrax.settings import Settings


class CausalSettings(Settings):
    isolate_documents: bool = False
    """Keep documents that share a row from seeing or predicting one another."""


class Shifted(NamedTuple):
    inputs: Int[Array, "*rows n"]
    targets: Targets
    positions: Int[Array, "*rows n"]
    documents: Int[Array, "*rows n"]
    continues: Bool[Array, "*rows"]
    ranks: Int[Array, "*rows n"] | None = None


class CausalLM(Objective):
    settings: CausalSettings
    causal = True

    @property
    def task(self) -> Task:
        return "causal"

    @property
    def framing(self) -> Framing | None:
        return super().framing if self.vocabulary.bos is None else "bos"

    def layout(self) -> Layout:
        return Packed(self.vocabulary, self.length + 1, overlap=1)

    def prepare(self, row: Row, key: Array) -> tuple[Shifted, Counts]:
        """The one place where labels are shifted."""
        isolated = self.settings.isolate_documents
        documents = row.documents if isolated else jnp.minimum(row.documents, 1)
        weights = ((documents[1:] == documents[:-1]) & (documents[1:] != 0)).astype(jnp.float32)
        documents, columns = documents[:-1], jnp.arange(len(weights))
        targets, positions = Targets(columns, row.tokens[1:], weights), positions_within(documents)
        inputs = row.tokens[:-1]
        if self.vocabulary.bos is not None:  # EOS is predicted, and BOS is read in its position
            inputs = jnp.where(inputs == self.vocabulary.eos, self.vocabulary.bos, inputs)
        example = Shifted(inputs, targets, positions, documents, row.continues)
        return example, {"tokens": weights.sum()}

    def visibility(self, batch: Shifted) -> Visibility:
        # Padding comes last, so causality alone hides it, and plain causal kernels apply.
        places = Places.in_order(batch.inputs.shape[1])
        if self.settings.isolate_documents:
            places = Places(batch.positions, batch.documents)
        return Visibility.among(places, causal=True, packed=True)

    def loss(self, network: Network, batch: Shifted, carry: None, context: Context) -> Outcome:
        encoded = network.backbone(batch.inputs, self.visibility(batch), context)
        sums, accuracy = network.token_loss(encoded.states, batch.targets)
        return Outcome({"tokens": sums}, {"accuracy": accuracy})
