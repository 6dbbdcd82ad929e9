"""Checks a user's objective before it trains, for faults that give wrong numbers silently."""

import difflib
from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from pretrax.errors import PretraxError
from pretrax.models import Context, Places, Visibility
from pretrax.objectives import Objective, Row
from pretrax.terminal import console
from pretrax.training import hosts, losses
from pretrax.training.blueprint import Blueprint, Weights
from pretrax.training.costs import loss_of
from pretrax.training.material import Material
from pretrax.training.planning import Plan
from pretrax.training.stored import StoredRun
from pretrax.user_code.importer import is_user_defined

SAME_SHAPE_TOLERANCE = 1e-6
"""Relative, between two calls of one compiled program. Only a GPU's atomic additions differ."""
OTHER_SHAPE_TOLERANCE = 1e-4
DEPENDENCE_MESSAGE = (
    "In this objective, the {} of a sequence depends on the other sequences of its batch, so the "
    "result would change with the number of microbatches. Make the sequences independent: return "
    "sums and no mean, and take noise from `context` or from the key of `prepare`. For a loss over "
    "the whole batch, such as in-batch negatives, set train.microbatches=1."
)
WEIGHT_NOISE = 0.02
"""Fresh weights are partly zero, which would hide a dependence."""
LONG_SEQUENCE = 1024
"""Past this length, two sequences are computed instead of four, to bound the memory."""


def check_contract(plan: Plan, material: Material) -> None:
    """Run the loss of each part that a user wrote on a few sequences, and refuse what is wrong."""
    sequence_count = min(plan.rows, 4 if plan.length <= LONG_SEQUENCE else 2)
    mesh = plan.mesh.build()
    for label, part in plan.blueprint.parts.items():
        if not is_user_defined(type(part.objective)):
            continue
        batch = next(material.batches(0, 1, range(sequence_count), label))
        inspector = MaskInspector()
        blueprint = part.with_model(precision="float32", rematerialize="none")
        must_be_independent = plan.config.train.microbatches != 1
        compute = jax.jit(
            partial(_compute_variants, blueprint, inspector, must_be_independent),
            out_shardings=NamedSharding(mesh, PartitionSpec()),
        )
        try:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                variants, alone = jax.device_get(compute(batch))
        except TypeError, ValueError, IndexError, ZeroDivisionError:
            # Unless the full batch raises the error too, the loss needs more sequences.
            jax.eval_shape(loss_of(blueprint, plan.rows), blueprint.abstract())
            if must_be_independent:
                raise PretraxError(DEPENDENCE_MESSAGE.format("loss")) from None
            continue
        jax.effects_barrier()
        inspector.check(part.objective)
        _check_independence(variants, alone)


def _compute_variants(
    blueprint: Blueprint, inspector: MaskInspector, must_be_independent: bool, rows: Row
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the outputs of variants of a batch, and those of each sequence computed alone.

    Variant 0 is the batch. Variant i + 1 has sequence i at every index.
    """
    objective = blueprint.objective
    weights_key, noise_key, step_key = jax.random.split(jax.random.key(0), 3)
    weights = blueprint.sharded(_add_noise(blueprint.initialize(weights_key), noise_key))
    sequence_count = len(rows.documents)
    carry = objective.initial_carry(sequence_count, training=True)
    batch = losses.prepare(objective, rows, jnp.arange(sequence_count), step_key, carry)

    def compute_outputs(batch: losses.Prepared) -> dict[str, Array]:
        context = Context.seeded(batch.keys, step_key, training=True)
        context.on_mask = inspector.record
        with jax.default_matmul_precision("highest"):
            outcome = objective.loss(blueprint.bind(weights), batch.examples, batch.carry, context)
        terms = {**outcome.sums, **context.losses}
        _check_term_weights(objective, terms)
        outputs = {f"loss term {name!r}": jnp.atleast_1d(sums) for name, sums in terms.items()}
        for path, array in jax.tree.leaves_with_path(outcome.carry):
            outputs[f"carry{jax.tree_util.keystr(path)}"] = array
        return outputs

    def compute_alone(sequence: losses.Prepared) -> dict[str, Array]:
        outputs = compute_outputs(jax.tree.map(lambda x: x[None], sequence))
        return jax.tree.map(lambda x: x[0], outputs)

    def compute_variant(indices: Array) -> dict[str, Array]:
        return compute_outputs(jax.tree.map(lambda x: x[indices], batch))

    indices = jnp.arange(sequence_count)
    repeated_indices = jnp.broadcast_to(indices[:, None], (sequence_count, sequence_count))
    variants = jax.lax.map(compute_variant, jnp.vstack([indices, repeated_indices]))
    return variants, jax.lax.map(compute_alone, batch) if must_be_independent else {}


def _check_term_weights(objective: Objective, terms: Collection[str]) -> None:
    """Refuse a misspelt name. A weight may also be for a term that a setting turns off."""
    weights = objective.term_weights()
    unweighted = {term.lower(): term for term in terms if term not in weights}
    for name in weights.keys() - set(terms):
        if similar := difflib.get_close_matches(name.lower(), unweighted, n=1, cutoff=0.8):
            raise PretraxError(
                f"This objective's term_weights names {name!r}, which is not a term of its loss. "
                f"Did you mean {unweighted[similar[0]]!r}?"
            )


def _add_noise(weights: Weights, key: Array) -> Weights:
    return {
        name: weight + WEIGHT_NOISE * jax.random.normal(jax.random.fold_in(key, i), weight.shape)
        for i, (name, weight) in enumerate(weights.items())
    }


def _check_independence(variants: dict[str, Any], alone: dict[str, Any]) -> None:
    for name, alone_outputs in alone.items():
        expected = variants[name][0]
        among_copies = np.stack([outputs[i] for i, outputs in enumerate(variants[name][1:])])
        depends_on_content = _count_mismatches(among_copies, expected, SAME_SHAPE_TOLERANCE) > 0
        # Another shape rounds differently, which can change one sequence's sampled token.
        depends_on_count = _count_mismatches(alone_outputs, expected, OTHER_SHAPE_TOLERANCE) > 1
        if depends_on_content or depends_on_count:
            raise PretraxError(DEPENDENCE_MESSAGE.format(name))


def _count_mismatches(actual: np.ndarray, expected: np.ndarray, relative_tolerance: float) -> int:
    """Return the number of sequences whose outputs differ."""
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = relative_tolerance * max(scale, 0.01)
    is_close = np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
    return sum(not each.all() for each in is_close)


class MaskInspector:
    """Records the masks that a loss gives to the backbone."""

    def __init__(self) -> None:
        self.restricts_by_position: list[bool] = []
        self.windows: list[int | None] = []
        self.is_packing_broken = False

    def record(self, mask: Visibility) -> None:
        has_rule = mask.causal or mask.keys.ranks is not None or mask.allowed is not None
        self.restricts_by_position.append(has_rule)
        self.windows.append(mask.window)
        if mask.by_column:
            jax.debug.callback(self._record_packing, mask.keys)

    def _record_packing(self, places: Places) -> None:
        documents = 1 if places.documents is None else places.documents
        for row_documents, positions in zip(
            *np.broadcast_arrays(documents, places.positions), strict=True
        ):
            for document in np.unique(row_documents[row_documents != 0]):
                (indices,) = np.nonzero(row_documents == document)
                if np.any(np.diff(indices) != 1) or np.any(np.diff(positions[indices]) != 1):
                    self.is_packing_broken = True

    def check(self, objective: Objective) -> None:
        if hosts.reduce_any([self.is_packing_broken])[0]:
            raise PretraxError(
                "This objective passes packed=True to Visibility.among, but a document is not one "
                "run of columns with consecutive positions. Remove packed=True."
            )
        if objective.causal and self.windows and not any(self.restricts_by_position):
            raise PretraxError(
                "This objective sets causal = True, but its loss gives the backbone a mask in "
                "which tokens attend to later tokens. Pass causal=True to Visibility.among."
            )
        if self.windows and all(self.windows):
            console.print(
                f"Note: this objective's own window of {self.windows[0]} applies to its loss "
                "only. For evaluation, generation and export to apply it, set model.windows."
            )


def check_source_backbone(source: StoredRun, blueprint: Blueprint) -> None:
    """Refuse to load weights into a backbone that lacks the user's modules that they trained in."""
    expected = _list_user_modules(source.blueprint)
    if missing := sorted(expected - _list_user_modules(blueprint)):
        raise PretraxError(
            f"The backbone of {source.folder.path} has its objective's own module {missing[0]}, "
            "which this run's backbone lacks. Continue it with that objective, or probe it with "
            "pretrax evaluate."
        )


def _list_user_modules(blueprint: Blueprint) -> set[str]:
    backbone = blueprint.bind(blueprint.abstract()).backbone
    classes = {type(module) for _, module in nnx.iter_modules(backbone)}
    return {module_class.__name__ for module_class in classes if is_user_defined(module_class)}
