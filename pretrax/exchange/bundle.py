"""The portable bundle: weights, and the forward pass as StableHLO, for any model at all."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

from pretrax.exchange.cards import remove_directories
from pretrax.exchange.forward import Model, create_inputs
from pretrax.files import write_json
from pretrax.training.blueprint import Weights
from pretrax.training.stored import StoredRun

BUNDLE_FORMAT = 1


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """JAX would write the path of each calling file into the bundle, and bundles get published."""
    option = "jax_traceback_in_locations_limit"
    before = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)


def write_bundle(
    folder: Path, stored: StoredRun, model: Model, weights: Weights, generator: bool
) -> None:
    """The function is (weights, ids, real, segments) -> (logits, states), for any row count.

    An encoder-decoder's takes the decoder's ids too.
    """
    objective = model.objective
    example = jax.tree.leaves(create_inputs(objective, objective.length))
    forward = jax.jit(model.compute_logits_and_states)
    abstract = model.create_abstract_weights()
    names = set(jax.eval_shape(model.get_downstream_weights, abstract))
    if names != abstract.keys():
        # A helper network stays out, unless `downstream` or `logits` computes with it.
        used_indices = jax.export.export(forward)(abstract, *example).module_kept_var_idx
        names |= {name for index, name in enumerate(sorted(abstract)) if index in used_indices}
        abstract = {name: weight for name, weight in abstract.items() if name in names}

    shape = jax.export.symbolic_shape(f"rows, {objective.length}")
    inputs = [jax.ShapeDtypeStruct(shape, values.dtype) for values in example]
    with _without_source_paths():
        exported = jax.export.export(forward, platforms=("cpu", "cuda", "tpu"))(abstract, *inputs)
    (folder / "forward.stablehlo").write_bytes(exported.serialize())
    arrays = {name: np.asarray(weights[name], order="C") for name in abstract}
    save_file(arrays, folder / "model.safetensors")
    description = {
        "pretrax_bundle": BUNDLE_FORMAT,
        "objective": Path(stored.config.objective_name).name,
        "part": stored.part or None,
        "generator": generator,
        "causal": objective.causal,
        "length": objective.length,
        "vocabulary": {k: v for k, v in vars(objective.vocabulary).items() if k != "spellings"},
        "model": remove_directories(objective.model.model_dump(mode="json")),
    }
    write_json(folder / "config.json", description)
