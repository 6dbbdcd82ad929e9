"""The step of word vectors: AdaGrad on the entries that a row reads, one row after another."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from pretrax.objectives import Row
from pretrax.objectives.baselines.vectors import ByLookups
from pretrax.training import losses
from pretrax.training.blueprint import Weights
from pretrax.training.optimizers import Schedule
from pretrax.training.step import State, Stepper, StepResult


class SparseStepper(Stepper):
    """An entry's features share one sum of squared gradients. Losses are summed, not averaged."""

    def _start(self, weights: Weights) -> State:
        squares = {name: jnp.zeros((len(table), 1)) for name, table in weights.items()}
        return State(jnp.int32(0), weights, squares, None)

    def _step(
        self, part: str, state: State, rows: Row, seed: ArrayLike, schedule: Schedule
    ) -> tuple[State, StepResult]:
        objective, key = self.objective, losses.key_for(seed, losses.TRAINING, state.step)
        assert isinstance(objective, ByLookups)
        batch = losses.prepare(objective, rows, jnp.arange(self.batch_size), key, None)
        rate = schedule.rate(self.optimizer.schedule, state.step)

        def update(tables: tuple[Weights, Any], row: Row) -> tuple[tuple[Weights, Any], tuple]:
            weights, squares = map(dict, tables)
            ids, size = objective.lookups(row), jnp.float32(0)
            # Fused into the update, these reads would make XLA copy each table.
            found = jax.lax.optimization_barrier(
                {name: _at(weights[name], ids[name]) for name in ids}
            )
            loss, gradients = jax.value_and_grad(objective.row_loss)(found, row)
            for name, gradient in gradients.items():
                at, gradient = ids[name].ravel(), gradient.reshape(ids[name].size, -1)
                energy = jnp.square(gradient).mean(1, keepdims=True)
                squares[name] = squares[name].at[at].add(energy, mode="promise_in_bounds")
                scale = -rate * jax.lax.rsqrt(_at(squares[name], at) + self.optimizer.epsilon)
                change = jax.lax.optimization_barrier(scale * gradient)
                weights[name] = weights[name].at[at].add(change, mode="promise_in_bounds")
                size += energy.sum() * gradient.shape[1]
            return (weights, squares), (loss, size)

        tables, (sums, sizes) = jax.lax.scan(
            update, (state.weights, state.optimizer), batch.examples
        )
        totals = losses.Totals({"pairs": sums.sum()}, {"pairs": batch.counts["pairs"].sum()}, {})
        norm = jnp.sqrt(sizes.sum()) / jnp.maximum(totals.counts["pairs"], 1)
        return State(state.step + 1, *tables, None), StepResult(totals, rate, norm)


def _at(table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode="promise_in_bounds")
