"""Reads a drafted export back from its files, and compares its outputs with the run's."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from safetensors.numpy import load_file

from pretrax.errors import PretraxError
from pretrax.exchange.checkpoint_weights import (
    convert_tensors,
    normalize_checkpoint,
    resolve_duplicate_biases,
)
from pretrax.exchange.forward import (
    TRUNK_OUTPUTS,
    Inputs,
    Model,
    Outputs,
    create_inputs,
    create_stock_objective,
    find_mismatches,
    move_to_device,
    run_forward,
    select_outputs,
)
from pretrax.exchange.importing import read_config
from pretrax.exchange.matching import Match
from pretrax.exchange.pretrained_files import read_tensors
from pretrax.exchange.tensors import Arrays
from pretrax.models.settings import TOKEN_HEAD
from pretrax.objectives import Objective
from pretrax.objectives.tasks import TaskObjective
from pretrax.training.blueprint import Weights

TOLERANCE = 1e-3
"""Relative to an output's greatest magnitude. Rescaled weights round differently in each layer."""
MIN_LENGTH = 160
"""Beyond T5's farthest bucket."""
MAX_LENGTH = 1024


class Reference(NamedTuple):
    inputs: Inputs
    outputs: Arrays


def choose_length(objective: Objective) -> int:
    """Return a sequence length that exceeds the model's windows, if its training length does."""
    beyond_windows = 5 * max(objective.model.windows) // 4
    return min(max(MIN_LENGTH, beyond_windows), MAX_LENGTH, objective.length)


def compute_reference(model: Model, weights: Weights, length: int) -> Reference:
    """Return the run's outputs for seeded sequences of `length` tokens."""
    inputs = create_inputs(model.objective, length)
    outputs = run_forward(model.compute_outputs, weights, inputs)
    if any(np.isnan(values).any() for values in outputs.values()):
        raise PretraxError(
            "The model's outputs are NaN, so it was not exported. If the run diverged, add --best "
            "for its checkpoint with the lowest validation loss."
        )
    return Reference(inputs, outputs)


def verify_stock(
    directory: Path, match: Match, objective: Objective, has_pooler: bool, reference: Reference
) -> None:
    """Import the files in `directory` into built-in layers, and compare them with `reference`."""
    family, config = read_config(directory)
    tensors = read_tensors(directory)
    config = normalize_checkpoint(family, config, tensors)
    settings = family.read(config, match.head).replace(pooler=has_pooler)
    if match.head:
        resolve_duplicate_biases(match.head, tensors)
    else:  # the model card describes the head
        settings = settings.replace(**{name: getattr(match.model, name) for name in TOKEN_HEAD})
    stock = create_stock_objective(objective, settings)
    if isinstance(stock, TaskObjective):  # the export has the targets' units in its last layer
        stock = replace(stock, settings=stock.settings.replace(centre=0.0, spread=1.0))
    model = Model.from_objective(stock)
    weights = convert_tensors(family, match.head, config, settings, tensors, model.shapes)
    if (directory / "heads.safetensors").exists():
        weights |= load_file(directory / "heads.safetensors")
    outputs = run_forward(model.compute_outputs, move_to_device(weights), reference.inputs)
    if not match.has_standard_head:
        outputs = {name: outputs[name] for name in TRUNK_OUTPUTS if name in outputs}
    if mismatch := _describe_mismatch(outputs, reference):
        raise PretraxError(
            f"As {match.name}, the export does not compute what the run does: {mismatch}. "
            "Nothing was written. Export it with --bundle."
        )


def verify_bundle(directory: Path, reference: Reference) -> None:
    """Call the StableHLO in `directory` on its weights, and compare it with `reference`."""
    exported = jax.export.deserialize(bytearray((directory / "forward.stablehlo").read_bytes()))

    def call_bundle(weights: Weights, inputs: Inputs) -> Outputs:
        logits, states = exported.call(weights, *jax.tree.leaves(inputs))
        return select_outputs(logits, states, inputs.real)

    weights = move_to_device(load_file(directory / "model.safetensors", backend="pread"))
    outputs = run_forward(call_bundle, weights, reference.inputs)
    if mismatch := _describe_mismatch(outputs, reference):
        raise PretraxError(
            f"The bundle does not compute what the run does: {mismatch}. Nothing was written. "
            "Check that the objective's forward pass depends only on its weights and inputs."
        )


def _describe_mismatch(outputs: Arrays, reference: Reference) -> str:
    mismatches = find_mismatches(outputs, reference.outputs, TOLERANCE)
    return ", ".join(f'"{name}" differs by {size:.2g}' for name, size in mismatches.items())
