"""Masked language modelling with a sentence task: BERT (Devlin et al., 2019) and its relatives."""

from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from pretrax.data.layouts import NO_LABEL, Framed, Layout, Row
from pretrax.data.pairs import Pairs
from pretrax.errors import PretraxError
from pretrax.models import Context, Dense
from pretrax.objectives.base import Counts, Network, Objective, Outcome, Task
from pretrax.objectives.masking import Masked, MaskingSettings, mask
from pretrax.objectives.metrics import Mean
from pretrax.objectives.targets import token_loss


class MaskedSettings(MaskingSettings):
    sentence_task: Literal["none", "nsp", "sop"] = "none"
    """BERT's next-sentence prediction, ALBERT's sentence-order prediction, or neither."""
    whole_sentences: bool = False
    """With no sentence task, end rows between sentences, as RoBERTa does. Pairs always do."""


class MaskedLM(Objective):
    settings: MaskedSettings
    needs_mask_token = True

    @property
    def paired(self) -> bool:
        return self.settings.sentence_task != "none"

    @property
    def task(self) -> Task:
        return "masked_pairs" if self.paired else "masked"

    def check(self) -> None:
        if self.paired and self.length < 5:
            raise PretraxError("[CLS] A [SEP] B [SEP] needs a data.length of at least 5.")

    def layout(self) -> Layout:
        if self.paired:
            return Pairs(self.vocabulary, self.length, self.settings.sentence_task)
        return Framed(self.vocabulary, self.length, self.settings.whole_sentences)

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        heads = super().heads(rngs)
        if self.paired:
            heads["sentence"] = Dense(self.model, self.model.width, 2, rngs, bias=True, role="head")
        return heads

    def prepare(self, row: Row, key: Array) -> tuple[Masked, Counts]:
        masked = mask(row, self.eligible(row), key, self.settings, self.vocabulary)
        counts = {"tokens": masked.targets.weights.sum()}
        if self.paired:
            counts["sentence"] = row.label != NO_LABEL
        return masked, counts

    def loss(self, network: Network, batch: Masked, carry: None, context: Context) -> Outcome:
        # A sentence task reads the first token too.
        read = jnp.pad(batch.targets.columns, [(0, 0), (int(self.paired), 0)])
        states = network.backbone(batch.inputs, batch.visibility(), context, at=read).states
        sums, metrics = {}, batch.shares()
        at_targets = states[:, int(self.paired) :]
        sums["tokens"], metrics["accuracy"] = network.token_loss(at_targets, batch.targets)
        if self.paired:
            logits = network.heads["sentence"](network.backbone.pool(states))
            labels = batch.row.label[:, None]
            labelled = labels != NO_LABEL
            sums["sentence"], metrics["sentence_accuracy"] = token_loss(
                logits[:, None], jnp.where(labelled, labels, 0), labelled
            )
            metrics["not_next_share"] = Mean.of(labels, labelled)
        return Outcome(sums, metrics)
