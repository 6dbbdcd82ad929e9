"""The largest sizes that a config may ask for. They are checked before anything is allocated."""

from collections.abc import Mapping
from typing import Any

from pretrax.errors import PretraxError
from pretrax.training.settings import MOST_STEPS

MAX_TOKENS_PER_STEP = 2**28
LIMITS = {
    "train.batch_size": 2**20,
    "train.steps": MOST_STEPS,
    "data.length": 2**20,
    "model.layers": 2**10,
    "model.decoder_layers": 2**10,
    "model.width": 2**16,
    "model.embedding_width": 2**16,
    "model.hidden_width": 2**20,
    "model.experts": 2**14,
    "model.max_positions": 2**24,
    "model.segment_types": 2**16,
    "model.bigrams": 2**28,
}


def check_limits(groups: Mapping[str, Any]) -> None:
    """Refuse a size above its limit. `groups` maps each group's name to its parsed settings."""
    for key, limit in LIMITS.items():
        group, name = key.split(".")
        value = getattr(groups[group], name)
        if value is not None and value > limit:
            raise PretraxError(f"{key}={value:,} is above the limit of {limit:,}. Lower it.")
    batch_size = groups["train"].batch_size
    length = groups["data"].length
    if batch_size * length > MAX_TOKENS_PER_STEP:
        raise PretraxError(
            f"train.batch_size={batch_size:,} x data.length={length:,} is above the limit of "
            f"{MAX_TOKENS_PER_STEP:,} tokens in a step. Lower either. The batch size counts "
            "sequences, not tokens."
        )
