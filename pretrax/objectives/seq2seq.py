"""From a source to its target, as in translation and summarization (Vaswani et al., 2017)."""

import jax.numpy as jnp
from jaxtyping import Array

from pretrax.data.layouts import Layout, Row
from pretrax.data.packed_pairs import PackedPairs
from pretrax.objectives.base import Counts, View
from pretrax.objectives.encoder_decoder import DecoderSettings, EncoderDecoder, Forced
from pretrax.settings import BelowOne


class SequenceSettings(DecoderSettings):
    label_smoothing: BelowOne = 0.1
    """In training, this share of a target's probability goes to the other tokens."""


class SequenceToSequence(EncoderDecoder):
    """A row holds `data.length` tokens of sources, and as many of their targets."""

    settings: SequenceSettings
    reads_pairs = True

    def layout(self) -> Layout:
        return PackedPairs(self.vocabulary, 2 * self.length)

    def prepare(self, row: Row, key: Array) -> tuple[Forced, Counts]:
        (source, target), (read, written) = jnp.split(row.tokens, 2), jnp.split(row.documents, 2)
        example = Forced.of(source, read, target, written, self.start)
        return example, {"tokens": example.targets.weights.sum()}

    def view(self, row: Row, example: Forced) -> View:
        targets = example.targets
        return View(row.tokens, targets._replace(columns=targets.columns + self.length))
