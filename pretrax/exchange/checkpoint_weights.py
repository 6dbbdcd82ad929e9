"""Converts the tensors of a Transformers checkpoint to Pretrax's weights."""

import numpy as np

from pretrax.errors import PretraxError
from pretrax.exchange.family import Family, Head
from pretrax.exchange.options import Values
from pretrax.exchange.tensors import Arrays, Shapes, applicable, take_ours
from pretrax.models import ModelSettings

MAX_LISTED_NAMES = 4


def normalize_checkpoint(family: Family, config: Values, tensors: Arrays) -> Values:
    """Return `config` with what Transformers infers from `tensors`, which may lose entries."""
    for rewrite in family.rewrites:
        config = rewrite.normalize_checkpoint(config, tensors)
    return config


def resolve_duplicate_biases(head: Head, tensors: Arrays) -> Arrays:
    """Return both tensors of an output bias that is stored twice with different values.

    Transformers computes with the copy, so in `tensors` the copy replaces the original.
    """
    duplicates: Arrays = {}
    for copy, original in head.bias_copies.items():
        stored_twice = copy in tensors and original in tensors
        if stored_twice and not np.array_equal(tensors[copy], tensors[original]):
            duplicates |= {name: tensors[name].astype(np.float32) for name in (copy, original)}
            tensors[original] = tensors[copy]
    return duplicates


def convert_tensors(
    family: Family,
    head: Head | None,
    config: Values,
    model: ModelSettings,
    tensors: Arrays,
    shapes: Shapes,
) -> Arrays:
    """Return those weights of `shapes` that the class holds. Empties `tensors` as it converts."""
    # Every XLNet has a query vector, which a left-to-right model never uses.
    shapes = {"heads.query": (model.width,), **shapes}
    table = applicable(family.table(head), shapes)
    expected = {name for tensor in table for name, _ in tensor.names(shapes)}
    if head:
        _merge_tied_copies(head, tensors, expected)
    _check_names(head.name if head else str(family.trunk), tensors, expected)
    weights = take_ours(table, tensors, shapes, model.heads)
    for rewrite in family.rewrites:
        rewrite.restore(weights, model, config)
    return weights


def _merge_tied_copies(head: Head, tensors: Arrays, expected: set[str]) -> None:
    """Keep each tied tensor once, under its original name. Any of its names may be stored."""
    for copy, original in head.copies.items():
        if copy in expected or copy not in tensors:
            continue
        tensor = tensors.pop(copy)
        if original not in tensors:
            tensors[original] = tensor
        elif not np.array_equal(tensor, tensors[original]):
            raise PretraxError(
                f"config.json says that {copy} is tied to {original}, but their values differ. If "
                "the output matrix was trained on its own, set tie_word_embeddings to false. "
                "Otherwise remove the tensor that the model does not use."
            )


def _check_names(class_name: str, tensors: Arrays, expected: set[str]) -> None:
    faults = {"lacks": expected - tensors.keys(), "has unknown": tensors.keys() - expected}
    for kind, names in faults.items():
        if not names:
            continue
        listing = ", ".join(sorted(names)[:MAX_LISTED_NAMES])
        if len(names) > MAX_LISTED_NAMES:
            listing += f" and {len(names) - MAX_LISTED_NAMES} more"
        raise PretraxError(
            f"As {class_name}, the checkpoint {kind} tensors: {listing}. "
            "Import a pretrained model with its own head and config."
        )
