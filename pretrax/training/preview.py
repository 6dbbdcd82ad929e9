"""The first rows of a run, as its objective sees them."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from pretrax.data.layouts import NO_LABEL
from pretrax.objectives import Objective, Row
from pretrax.training import losses
from pretrax.training.config import Config
from pretrax.training.inputs import Inputs


def preview(config: Config, count: int) -> list[dict[str, Any]]:
    """Up to `count` rows of each part's first batch, corrupted as a first step corrupts them."""
    inputs = Inputs(config)
    places = range(min(count, config.train.batch_size))
    return [
        row | {"part": label, "causal": part.causal}
        for label, part in config.build_objective(inputs.vocabulary).parts.items()
        for row in _rows(
            part, inputs.tokenizer, inputs.training[label].at(0, places), config.train.seed
        )
    ]


def _rows(
    objective: Objective, tokenizer: Tokenizer, rows: Row, seed: int
) -> Iterator[dict[str, Any]]:
    @jax.jit
    def examples_of(rows: Row) -> Any:
        key = losses.key_for(np.uint32(seed), losses.TRAINING)
        return losses.prepare(objective, rows, jnp.arange(len(rows.tokens)), key, None).examples

    both = jax.device_get((rows, examples_of(rows)))
    for place in range(len(rows.tokens)):
        row, example = jax.tree.map(lambda x, place=place: x[place], both)
        label = None if row.label == NO_LABEL else int(row.label)
        tokens = list(_tokens(objective, tokenizer, row, example))
        yield {"tokens": tokens, "label": label, "backward": bool(row.backward)}


def _tokens(
    objective: Objective, tokenizer: Tokenizer, row: Row, example: Any
) -> Iterator[dict[str, Any]]:
    def alone(token: int) -> str:
        return tokenizer.decode([token], skip_special_tokens=False)

    inputs, targets, order = objective.view(row, example)
    slots = {} if targets is None else {c: i for i, c in enumerate(targets.columns.tolist())}
    stream = DecodeStream(skip_special_tokens=False)
    for column in np.flatnonzero(row.documents[: len(inputs)]):
        original, given, slot = int(row.tokens[column]), int(inputs[column]), slots.get(column)
        predicted = targets is not None and slot is not None and targets.weights[slot] > 0
        yield {
            "text": stream.step(tokenizer, original) or "",
            "id": original,
            "input_id": given,
            "input": None if given == original else alone(given),
            "target_id": int(targets.ids[slot]) if targets and predicted else None,
            "rank": int(order[column]) if predicted and order is not None else None,
            "segment": int(row.segments[column]),
        }
