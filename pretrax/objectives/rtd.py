"""Replaced-token detection: ELECTRA (Clark et al., 2020)."""

from typing import Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from pydantic import NonNegativeFloat

from pretrax.data.layouts import Framed, Layout, Row
from pretrax.data.pairs import Pairs
from pretrax.errors import PretraxError
from pretrax.models import Context, Dense, Encoder, ModelSettings, Places, TokenHead, Weight
from pretrax.models.layers import ACTIVATIONS
from pretrax.objectives.base import Counts, Network, Objective, Outcome, Scoring, Task
from pretrax.objectives.masking import Masked, MaskingSettings, mask
from pretrax.objectives.metrics import AreaUnderCurve, Majority, Mean, Metric
from pretrax.objectives.mlm import MaskedLM, MaskedSettings
from pretrax.objectives.targets import Graded, Targets, graded, map_over_targets, summed
from pretrax.settings import PositiveShare, Share


class DetectionSettings(MaskingSettings):
    mask_share: Share = 0.85
    """The share of chosen tokens that the generator sees as [MASK]."""
    random_share: Share = 0.0
    """The share that it sees as a random token. It sees the rest as they are."""
    generator_size: PositiveShare = 0.25
    """The generator's share of the backbone's heads and widths. It has as many layers."""
    discriminator_weight: NonNegativeFloat = 50.0
    """The discriminator's loss is multiplied by this and added to the generator's."""
    embedding_sharing: Literal["plain", "disentangled"] = "plain"
    """`disentangled`, from DeBERTaV3: the discriminator trains only a difference to the table."""
    pairs: bool = False
    """Read rows as [CLS] A [SEP] B [SEP], where B always follows A."""


class Detector(nnx.Module):
    """The discriminator's head: a logit for "this token was replaced"."""

    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs) -> None:
        self.activation = settings.activation
        self.transform = Dense(settings, settings.width, settings.width, rngs)
        self.output = Dense(settings, settings.width, 1, rngs, bias=True, role="head")

    def __call__(self, states: Float[Array, "... width"]) -> Float[Array, "... 1"]:
        hidden = ACTIVATIONS[self.activation](self.transform(states))
        return self.output(hidden)


def replace(
    tokens: Int[Array, "rows n"], targets: Targets, samples: Int[Array, "rows slots"]
) -> tuple[Int[Array, "rows n"], Bool[Array, "rows n"]]:
    """The text with the samples put in, and its labels. A right sample counts as original."""
    samples = jnp.where(targets.weights > 0, samples, targets.ids)
    corrupted = jnp.put_along_axis(tokens, targets.columns, samples, axis=1, inplace=False)
    return corrupted, corrupted != tokens


class ReplacedTokenDetection(Objective):
    """The backbone is the discriminator. The generator is a helper that borrows its embeddings."""

    settings: DetectionSettings
    needs_mask_token = True

    @property
    def task(self) -> Task:
        return "detection"

    def check(self) -> None:
        if self.settings.pairs and self.length < 5:
            raise PretraxError("objective.pairs needs a data.length of at least 5.")
        if self.settings.embedding_sharing == "disentangled" and self.model.bigrams:
            raise PretraxError("Disentangled sharing covers no bigram table. Set model.bigrams=0.")

    def layout(self) -> Layout:
        if self.settings.pairs:
            return Pairs(self.vocabulary, self.length, "none")
        return Framed(self.vocabulary, self.length)

    def generator_settings(self) -> ModelSettings:
        model = self.model
        heads = max(1, round(model.heads * self.settings.generator_size))
        return model.replace(
            heads=heads,
            key_value_heads=None,
            value_embeddings=False,
            experts=1,
            width=heads * model.head_width,
            hidden_width=model.hidden_width and max(1, model.hidden_width * heads // model.heads),
            embedding_width=model.table_width,
            head_transform=model.head_transform or model.tie_head,
        )

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        generator, vocabulary = self.generator_settings(), self.vocabulary.size
        heads: dict[str, nnx.Module | nnx.Param] = {
            "generator": Encoder(generator, rngs),
            "generator_tokens": TokenHead(generator, vocabulary, rngs),
            "detector": Detector(self.model, rngs),
        }
        if self.settings.embedding_sharing == "disentangled":
            zeros = jnp.zeros((vocabulary, self.model.table_width))
            heads["token_difference"] = Weight(zeros, "embedding", ("vocabulary", "width"))
        return heads

    def downstream(self, network: Network) -> Network:
        backbone = nnx.clone(network.backbone)
        if self.settings.embedding_sharing == "disentangled":
            shared = jax.lax.stop_gradient(backbone.embeddings.tokens[...])
            backbone.embeddings.tokens[...] = shared + network.heads["token_difference"][...]
        return Network(backbone, {"detector": network.heads["detector"]})

    def generator(self, network: Network) -> tuple[Objective, Network]:
        backbone = nnx.clone(network.backbone)
        backbone.encoder, backbone.pooler = network.heads["generator"], None
        model = self.generator_settings().replace(pooler=False)
        objective = MaskedLM(MaskedSettings(), model, self.vocabulary, self.length)
        return objective, Network(backbone, {"tokens": network.heads["generator_tokens"]})

    def logits(self, network: Network, states: Float[Array, "... width"]) -> Float[Array, "... 1"]:
        return network.heads["detector"](states)

    def scoring(self, network: Network) -> Scoring:
        return "plausibility"

    def token_scores(
        self, network: Network, ids: Int[Array, "rows n"], places: Places, targets: Targets
    ) -> Float[Array, "rows slots"]:
        """The log-probability that each target is original."""
        states = targets.pick(self.encode(network, ids, places).states)
        return jax.nn.log_sigmoid(-self.logits(network, states)[..., 0])

    def term_weights(self) -> dict[str, float]:
        return {"discriminator": self.settings.discriminator_weight}

    def prepare(self, row: Row, key: Array) -> tuple[Masked, Counts]:
        masked = mask(row, self.eligible(row), key, self.settings, self.vocabulary)
        real = jnp.sum(row.documents != 0)
        return masked, {"generator": masked.targets.weights.sum(), "discriminator": real}

    def loss(self, network: Network, batch: Masked, carry: None, context: Context) -> Outcome:
        embeddings, targets = network.backbone.embeddings, batch.targets
        visibility, real = batch.visibility(), batch.row.documents != 0

        masked = embeddings(batch.inputs, visibility.queries, context, packed=True)
        states = network.heads["generator"](masked, visibility, context, at=targets.columns).states
        noise, size = context.fork(), self.vocabulary.size

        def propose(part: tuple[Array, Array], slots: Array) -> tuple[Graded, Array]:
            logits = network.heads["generator_tokens"](part[0], embeddings)
            gumbel = -jnp.log(-jnp.log(noise.uniform_at(slots, size)))
            return graded(logits, part[1]), jnp.argmax(logits + gumbel, -1)

        grades, samples = map_over_targets(propose, (states, targets.ids), self.model, size)
        generator, generator_accuracy = summed(grades, targets.weights)
        corrupted, replaced = replace(batch.row.tokens, targets, samples)

        states = self.downstream(network).backbone(corrupted, visibility, context).states
        logits = self.logits(network, states)[..., 0]
        discriminator = jnp.sum(optax.sigmoid_binary_cross_entropy(logits, replaced) * real, axis=1)

        metrics = detection_metrics(logits, replaced, real) | batch.shares()
        metrics["generator_accuracy"] = generator_accuracy
        return Outcome({"generator": generator, "discriminator": discriminator}, metrics)


def detection_metrics(logits: Array, replaced: Array, real: Array) -> dict[str, Metric]:
    """Most tokens are original, so accuracy means little without `majority_baseline` beside it."""
    flagged = logits > 0
    return {
        "accuracy": Mean.of(flagged == replaced, real),
        "majority_baseline": Majority(Mean.of(replaced, real)),
        "replaced_share": Mean.of(replaced, real),
        "precision": Mean.of(replaced, flagged & real),
        "recall": Mean.of(flagged, replaced & real),
        "auc": AreaUnderCurve.of(logits, replaced, real),
    }
