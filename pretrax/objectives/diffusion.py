"""Masked diffusion (Sahoo et al., 2024), whose loss is a bound on the negative log-likelihood.

The paper hides each token with a uniform probability t, and divides the cross-entropy by t. Here k
of the n tokens are hidden, for a uniform k, and the divisor is k / n. That is the same bound with t
integrated out, so it needs no least t and varies less.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pretrax.data.layouts import Layout, Packed, Row
from pretrax.models import Context, Places, Visibility
from pretrax.objectives.base import Counts, Network, Objective, Outcome, Task
from pretrax.objectives.selection import choose_tokens
from pretrax.objectives.targets import Targets
from pretrax.settings import Settings


class Noised(NamedTuple):
    inputs: Int[Array, "*rows n"]
    real: Bool[Array, "*rows n"]
    targets: Targets


class MaskedDiffusion(Objective):
    settings: Settings
    needs_mask_token = True
    any_order = True

    @property
    def task(self) -> Task:
        return "masked"

    def layout(self) -> Layout:
        return Packed(self.vocabulary, self.length)

    def prepare(self, row: Row, key: Array) -> tuple[Noised, Counts]:
        """An EOS is hidden like any token, so that samples can end."""
        count_key, choice_key = jax.random.split(key)
        real = row.documents != 0
        count = jax.random.randint(count_key, (), 1, real.sum() + 1)
        hidden = choose_tokens(choice_key, real, count) & real
        targets = Targets(jnp.arange(len(real)), row.tokens, hidden * real.sum() / count)
        inputs = jnp.where(hidden, self.vocabulary.mask or 0, row.tokens)
        return Noised(inputs, real, targets), {"tokens": real.sum()}

    def loss(self, network: Network, batch: Noised, carry: None, context: Context) -> Outcome:
        visibility = Visibility.among(
            Places.in_order(batch.inputs.shape[1], batch.real), packed=True
        )
        states = network.backbone(batch.inputs, visibility, context).states
        sums, accuracy = network.token_loss(states, batch.targets)
        return Outcome({"tokens": sums}, {"accuracy": accuracy})
