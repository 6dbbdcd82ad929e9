"""BERT's corruption, which masked LM and ELECTRA's generator share."""

from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from pydantic import PositiveInt, model_validator

from pretrax.data.layouts import Row
from pretrax.data.vocabulary import Vocabulary
from pretrax.errors import PretraxError
from pretrax.models import Places, Visibility
from pretrax.objectives.metrics import Mean
from pretrax.objectives.selection import budget, choose_tokens, choose_words, slots
from pretrax.objectives.targets import Targets
from pretrax.settings import PositiveShare, Settings, Share

MASKED, RANDOM, KEPT = range(3)
LONGEST_WORD = 8
"""Word masking keeps at least this many slots, so that a short row can hide a word whole."""


class MaskingSettings(Settings):
    rate: PositiveShare = 0.15
    """The share of a row's ordinary tokens that is chosen for prediction."""
    masking: Literal["token", "whole_word", "ngram"] = "token"
    """Choose single tokens, whole words, or runs of n words with p(n) proportional to 1/n."""
    max_ngram: PositiveInt = 3
    """The most words in a run, for `ngram`."""
    mask_share: Share = 0.8
    """The share of chosen tokens that become [MASK]."""
    random_share: Share = 0.1
    """The share of chosen tokens that become a random token. The rest are kept."""
    random_specials: bool = False
    """Let the random token be a special one too, as BERT's code does."""

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise PretraxError(
                f"objective.mask_share={self.mask_share} and objective.random_share="
                f"{self.random_share} add up to more than 1. Lower one of them."
            )
        return self


class Masked(NamedTuple):
    row: Row
    inputs: Int[Array, "*rows n"]
    targets: Targets
    fates: Int[Array, "*rows slots"]
    """MASKED, RANDOM or KEPT, for each target."""

    def visibility(self) -> Visibility:
        """Every real token sees every other. Corrupted ids have no say in what is real."""
        real, segments = self.row.documents != 0, self.row.segments
        return Visibility.among(Places.in_order(self.inputs.shape[1], real, segments), packed=True)

    def shares(self) -> dict[str, Mean]:
        names = {"mask_share": MASKED, "random_share": RANDOM, "kept_share": KEPT}
        return {k: Mean.of(self.fates == fate, self.targets.weights) for k, fate in names.items()}


def mask(
    row: Row,
    eligible: Bool[Array, " n"],
    key: Array,
    settings: MaskingSettings,
    vocabulary: Vocabulary,
) -> Masked:
    choice_key, fate_key, random_key = jax.random.split(key, 3)
    count, most = budget(settings.rate, eligible), slots(settings.rate, len(eligible))
    if settings.masking == "token":
        chosen = choose_tokens(choice_key, eligible, count)
    else:
        longest = settings.max_ngram if settings.masking == "ngram" else 1
        chosen = choose_words(choice_key, eligible, row.word_starts, count, longest)
        most = max(most, LONGEST_WORD)
    targets = Targets.where(chosen, row.tokens, most)

    draw = jax.random.uniform(fate_key, targets.ids.shape)
    edges = jnp.array([settings.mask_share, settings.mask_share + settings.random_share])
    fates = jnp.sum(draw[:, None] >= edges, axis=1)
    pool = np.arange(vocabulary.size) if settings.random_specials else vocabulary.ordinary()
    random = jax.random.choice(random_key, pool, targets.ids.shape)
    assert vocabulary.mask is not None, "the objective must set needs_mask_token"
    shown = jnp.choose(fates, [vocabulary.mask, random, targets.ids], mode="clip")
    inputs = row.tokens.at[targets.columns].set(jnp.where(targets.weights > 0, shown, targets.ids))
    return Masked(row, inputs, targets, fates)
