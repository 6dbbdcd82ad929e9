"""What objectives with a decoder share. The backbone is the encoder, and the decoder is a head."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pretrax.data.framing import Framing
from pretrax.models import Cache, Context, Encoder, Places, Source, Visibility
from pretrax.models.visibility import positions_within
from pretrax.objectives.base import Network, Objective, Outcome, Scoring, Task
from pretrax.objectives.targets import Targets
from pretrax.settings import BelowOne, Settings


class DecoderSettings(Settings):
    label_smoothing: BelowOne = 0.0
    """In training, this share of a target's probability goes to the other tokens."""


class Forced(NamedTuple):
    """Teacher forcing: the decoder reads the start token, then each target but the last."""

    source: Int[Array, "*rows n"]
    source_documents: Int[Array, "*rows n"]
    inputs: Int[Array, "*rows m"]
    documents: Int[Array, "*rows m"]
    """A target reads the source that has its number."""
    targets: Targets
    notes: Any = None

    @classmethod
    def of(
        cls, source: Array, source_documents: Array, target: Array, documents: Array, start: int
    ) -> Self:
        """For one row. The one place where a decoder's labels are shifted."""
        inputs = jnp.where(positions_within(documents) == 0, start, jnp.roll(target, 1))
        targets = Targets(jnp.arange(len(target)), target, (documents != 0).astype(jnp.float32))
        return cls(source, source_documents, inputs, documents, targets)


class EncoderDecoder(Objective):
    settings: DecoderSettings

    @property
    def task(self) -> Task:
        return "text_to_text"

    @property
    def framing(self) -> Framing:
        return "ended"

    @property
    def start(self) -> int:
        """As in T5 and Marian, the padding token serves as the decoder's BOS."""
        return self.vocabulary.pad

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        model = self.model.replace(layers=self.model.decoder_layers or self.model.layers)
        return super().heads(rngs) | {"decoder": Encoder(model, rngs, decodes=True)}

    def scoring(self, network: Network) -> Scoring | None:
        return None

    def decode(
        self,
        network: Network,
        ids: Int[Array, "rows m"],
        visibility: Visibility,
        source: Source,
        context: Context,
        caches: tuple[Cache, ...] | None = None,
        before: Int[Array, "rows m"] | None = None,
    ) -> Float[Array, "rows m width"]:
        embeddings = network.backbone.embeddings
        x = embeddings(ids, visibility.queries, context, before, visibility.by_column)
        embedded = embeddings.for_values(ids)
        return network.heads["decoder"](x, visibility, context, caches, embedded, source).states

    def loss(self, network: Network, batch: Forced, carry: None, context: Context) -> Outcome:
        read, written = self._places(batch.source_documents), self._places(batch.documents)
        encoded = network.backbone(batch.source, Visibility.among(read, packed=True), context)
        source = Source(encoded.states, Visibility(written, read))
        visibility = Visibility.among(written, causal=True, packed=True)
        states = self.decode(network, batch.inputs, visibility, source, context)
        smoothing = self.settings.label_smoothing if context.training else 0.0
        sums, accuracy = network.token_loss(states, batch.targets, smoothing)
        return Outcome({"tokens": sums}, {"accuracy": accuracy})

    def _places(self, documents: Int[Array, "rows n"]) -> Places:
        """Where only distances count, all rows share their positions, which is cheaper."""
        if self.model.positions in ("learned", "sinusoidal"):
            return Places(positions_within(documents), documents)
        return Places.in_order(documents.shape[1])._replace(documents=documents)


def logits_and_states(
    objective: Objective,
    network: Network,
    ids: Array,
    real: Array,
    segments: Array,
    decoder_ids: Array | None = None,
) -> tuple[Array, Array]:
    """Of any objective, for one text a row. A decoder's logits follow each of its own ids."""
    places = Places.in_order(ids.shape[1], real, segments)
    final = states = objective.encode(network, ids, places).states
    if isinstance(objective, EncoderDecoder) and decoder_ids is not None:
        own = Places.in_order(decoder_ids.shape[1], jnp.ones(decoder_ids.shape, bool))
        visibility = Visibility.among(own, causal=True, packed=True)
        source = Source(states, Visibility(own, places))
        final = objective.decode(network, decoder_ids, visibility, source, Context.inference())
    return objective.logits(network, final), states
