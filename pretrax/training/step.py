"""The jitted, mesh-aware functions: initialize, take a step, validate."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike

from pretrax.data.batches import VALIDATION_SEED
from pretrax.models.kernels import noting_kernels
from pretrax.models.sharding import MESH_AXES_OF
from pretrax.objectives import Row
from pretrax.training import hosts, losses
from pretrax.training.blueprint import Blueprint, Weights
from pretrax.training.compiler_options import select_compiler_options
from pretrax.training.losses import Totals, key_for
from pretrax.training.mesh import MeshShape
from pretrax.training.optimizers import Schedule, build_optimizer
from pretrax.training.settings import OptimizerSettings


class State(NamedTuple):
    step: Array
    weights: Weights
    optimizer: optax.OptState
    carry: Any


class StepResult(NamedTuple):
    totals: Totals
    rate: Array
    gradient_norm: Array


class Stepper:
    """The seed, the rate and the schedule's length are arguments, not compiled in."""

    def __init__(
        self,
        blueprint: Blueprint,
        optimizer: OptimizerSettings,
        shape: MeshShape,
        batch_size: int,
        microbatches: int,
        abstract: bool = False,
        deterministic: bool = False,
        devices: Sequence[jax.Device] | None = None,
    ) -> None:
        """An `abstract` one needs no devices, and can only be traced."""
        self.blueprint, self.objective, self.optimizer = blueprint, blueprint.objective, optimizer
        self.batch_size, self.microbatches = batch_size, microbatches
        self.kernels: set[str] = set()
        """Those of attention, once the step has been traced."""
        mesh = shape.abstract() if abstract else shape.build(devices)
        self._mesh = mesh.abstract_mesh if isinstance(mesh, Mesh) else mesh
        platform = mesh.devices.flat[0].platform if isinstance(mesh, Mesh) else "cpu"
        compiler_options = select_compiler_options(platform, deterministic)
        whole = NamedSharding(mesh, PartitionSpec())
        self.by_rows = NamedSharding(mesh, PartitionSpec(MESH_AXES_OF["rows"]))
        by_name = {n: NamedSharding(mesh, shape.partition(s)) for n, s in blueprint.specs.items()}

        def place(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            """The optimizer's moments are keyed by their weight's name, and lie where it does."""
            named = by_name.get(getattr(path[-1], "key", ""), whole)
            sharding = self.by_rows if path[0].name == "carry" else named
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        outline = jax.eval_shape(self._start, blueprint.abstract())
        self.abstract_state: State = jax.tree.map_with_path(place, outline)
        placed = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self.initialize = jax.jit(self._initialize, out_shardings=placed)
        self.parts, self.steps, self._validators = blueprint.parts, {}, {}
        for part in self.parts:
            self.steps[part] = jax.jit(
                partial(self._step, part),
                in_shardings=(placed, self.by_rows, whole, whole),
                out_shardings=(placed, whole),
                donate_argnums=0,
                compiler_options=compiler_options,
            )
            self._validators[part] = jax.jit(
                partial(self._evaluate, part),
                in_shardings=(by_name, self.by_rows, self.by_rows, self.by_rows),
                out_shardings=(whole, self.by_rows),
                compiler_options=compiler_options,
            )
        self._validation_carry = jax.jit(
            lambda part: self.objective.parts[part].initial_carry(batch_size, training=False),
            static_argnums=0,
            out_shardings=self.by_rows,
        )

    def step(
        self, state: State, rows: Any, seed: ArrayLike, schedule: Schedule, part: str = ""
    ) -> tuple[State, StepResult]:
        return self.steps[part](state, rows, seed, schedule)

    def own_rows(self) -> list[int]:
        """The places in a batch that this process's devices hold."""
        parts = self.by_rows.addressable_devices_indices_map((self.batch_size,)).values()
        return sorted({row for part in parts if part for row in range(self.batch_size)[part[0]]})

    def spread(self, rows: Any) -> Any:
        """From this process's rows, or from all of them, to arrays that span the processes."""
        if not hosts.are_several():
            return rows
        whole = jax.tree.map(lambda x: (self.batch_size, *x.shape[1:]), rows)
        return jax.tree.map(
            partial(jax.make_array_from_process_local_data, self.by_rows), rows, whole
        )

    def traced(self, part: str = "") -> jax.stages.Traced:
        """The step on arrays that do not exist. It can be lowered for any platform."""
        schedule = Schedule.of(self.optimizer, 1, 0, peak=1.0)
        rows = self._create_abstract_batch(self.parts[part].objective.blank())
        return self.steps[part].trace(self.abstract_state, rows, np.uint32(0), schedule)

    def compile_step(self, part: str = "") -> jax.stages.Compiled:
        """Compile ahead of time. JAX caches the program for later calls, and for `step`."""
        return self.traced(part).lower().compile()

    def compile_validation(self, part: str = "") -> jax.stages.Compiled:
        """Compile ahead of time. JAX caches the program for `validate`."""
        rows, indices = self._create_abstract_batch(
            (self.parts[part].objective.blank(), np.uint32(0))
        )
        carry = self._validation_carry.eval_shape(part)
        weights = self.abstract_state.weights
        return self._validators[part].lower(weights, rows, indices, carry).compile()

    def _create_abstract_batch(self, row: Any) -> Any:
        """Return a batch of arrays like those of `row`, as `spread` passes them."""
        sharding = self.by_rows if hosts.are_several() else None
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.batch_size, *x.shape), x.dtype, sharding=sharding),
            row,
        )

    def _start(self, weights: Weights) -> State:
        moments = build_optimizer(self.optimizer, self.blueprint.specs, 0.0).init(weights)
        carry = self.objective.initial_carry(self.batch_size, training=True)
        return State(jnp.int32(0), weights, moments, carry)

    def _initialize(self, seed: ArrayLike, given: Weights | None = None) -> State:
        """`given` weights take the place of fresh ones, or of a table's first rows."""
        weights = self.blueprint.initialize(key_for(seed, losses.INITIALIZATION))
        for name, first in (given or {}).items():
            whole = first.shape == weights[name].shape
            weights[name] = first if whole else weights[name].at[: len(first)].set(first)
        return self._start(weights)

    def _step(
        self, part: str, state: State, rows: Row, seed: ArrayLike, schedule: Schedule
    ) -> tuple[State, StepResult]:
        key, blueprint = key_for(seed, losses.TRAINING, state.step), self.parts[part]
        carry = state.carry[part] if part else state.carry
        batch = losses.prepare(blueprint.objective, rows, jnp.arange(self.batch_size), key, carry)
        with jax.sharding.use_abstract_mesh(self._mesh), noting_kernels(self.kernels):
            gradient, totals, carry = losses.gradients(
                blueprint, blueprint.own(state.weights), batch, key, self.microbatches
            )
        idle = {
            name: jnp.zeros_like(w) for name, w in state.weights.items() if name not in gradient
        }
        rate = schedule.rate(self.optimizer.schedule, state.step)
        optimizer = build_optimizer(
            self.optimizer, self.blueprint.specs, rate, blueprint.objective.model.dtype
        )
        with jax.sharding.use_abstract_mesh(self._mesh):
            updates, moments = optimizer.update(gradient | idle, state.optimizer, state.weights)
        # Frozen weights and other parts' heads get neither weight decay nor Muon's momentum.
        weights, moments = jax.tree.map_with_path(
            lambda path, old, new: old if getattr(path[-1], "key", "") in idle else new,
            (state.weights, state.optimizer),
            (optax.apply_updates(state.weights, updates), moments),
        )
        state = State(
            state.step + 1, weights, moments, state.carry | {part: carry} if part else carry
        )
        return state, StepResult(totals, rate, optax.tree.norm(gradient))

    def _evaluate(
        self, part: str, weights: Weights, rows: Row, indices: Array, carry: Any
    ) -> tuple[Totals, Any]:
        key, blueprint = key_for(VALIDATION_SEED, losses.VALIDATION), self.parts[part]
        batch = losses.prepare(blueprint.objective, rows, indices, key, carry)
        with jax.sharding.use_abstract_mesh(self._mesh):
            return losses.evaluate(blueprint, weights, batch, key, self.microbatches)

    def validate(
        self, weights: Weights, batches: Iterable[tuple[Row, np.ndarray]], part: str = ""
    ) -> Totals:
        """Sums on the host in float64. Training's carry is neither read nor changed."""
        carry, results = self._validation_carry(part), []
        for rows, indices in batches:
            totals, carry = self._validators[part](weights, *self.spread((rows, indices)), carry)
            results.append(totals)
        on_host = jax.device_get(results)
        return jax.tree.map(lambda *each: np.sum(each, axis=0, dtype=np.float64), *on_host)
