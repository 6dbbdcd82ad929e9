"""A new objective: move some tokens about, and predict which token belongs in each such place.

pretrax train --config.objective.name=examples/shuffled_tokens.py --workdir runs/shuffled
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pretrax.models import Context, Places, Visibility
from pretrax.objectives import Counts, Framed, Network, Objective, Outcome, Row, Targets
from pretrax.objectives.selection import budget, choose_tokens, slots
from pretrax.settings import PositiveShare, Settings


class ShuffleSettings(Settings):
    rate: PositiveShare = 0.15
    """The share of tokens that change places. Set it with --config.objective.rate."""


class Shuffled(NamedTuple):
    inputs: Array
    real: Array
    targets: Targets


class ShuffledTokens(Objective):
    settings: ShuffleSettings

    def layout(self) -> Framed:
        return Framed(self.vocabulary, self.length)

    def prepare(self, row: Row, key: Array) -> tuple[Shuffled, Counts]:
        choice_key, order_key = jax.random.split(key)
        rate, eligible = self.settings.rate, self.eligible(row)
        chosen = choose_tokens(choice_key, eligible, budget(rate, eligible))
        targets = Targets.where(chosen, row.tokens, slots(rate, self.length))
        # Unused slots come last, and sort last, so they keep their own tokens.
        noise = jax.random.uniform(order_key, targets.ids.shape)
        order = jnp.argsort(jnp.where(targets.weights > 0, noise, 1))
        inputs = row.tokens.at[targets.columns].set(targets.ids[order])
        return Shuffled(inputs, row.documents != 0, targets), {"tokens": targets.weights.sum()}

    def loss(self, network: Network, batch: Shuffled, carry: None, context: Context) -> Outcome:
        visibility = Visibility.among(Places.in_order(self.length, batch.real), packed=True)
        states = network.backbone(batch.inputs, visibility, context).states
        sums, accuracy = network.token_loss(batch.targets.pick(states), batch.targets)
        return Outcome({"tokens": sums}, {"accuracy": accuracy})
