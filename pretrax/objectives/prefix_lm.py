"""A prefix language model: a decoder reads a prefix both ways, and predicts what follows it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pretrax.data.layouts import Row
from pretrax.models import Visibility
from pretrax.objectives.base import Counts
from pretrax.objectives.clm import CausalLM, CausalSettings, Shifted
from pretrax.settings import PositiveShare


class PrefixSettings(CausalSettings):
    longest_prefix: PositiveShare = 1.0
    """Each row's prefix has a uniformly random length, up to this share of the row."""


class PrefixLM(CausalLM):
    settings: PrefixSettings
    reads_prompt_whole = True

    def prepare(self, row: Row, key: Array) -> tuple[Shifted, Counts]:
        example, _ = super().prepare(row, key)
        longest = self.settings.longest_prefix * (jnp.sum(row.documents != 0) - 1)
        # The prefix's last token makes the first prediction.
        last = jax.random.randint(key, (), 0, jnp.maximum(longest, 1).astype(jnp.int32))
        columns = example.targets.columns
        targets = example.targets._replace(weights=example.targets.weights * (columns >= last))
        example = example._replace(targets=targets, ranks=jnp.maximum(columns, last))
        return example, {"tokens": targets.weights.sum()}

    def visibility(self, batch: Shifted) -> Visibility:
        places = super().visibility(batch).queries._replace(ranks=batch.ranks)
        return Visibility.among(places, packed=True)
