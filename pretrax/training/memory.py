"""The bytes that a step needs on each device, estimated from its trace."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from pretrax.models.kernels import Heads, Problem, noting_kernels
from pretrax.models.layers import pad_to_multiple
from pretrax.training.blueprint import Blueprint
from pretrax.training.costs import loss_of
from pretrax.training.dataflow import Graph, Value
from pretrax.training.liveness import estimate_peak_bytes
from pretrax.training.mesh import MeshShape
from pretrax.training.optimizers import rule_of
from pretrax.training.settings import OptimizerSettings

KERNEL_TILE_SIZE = 64
"""A fused attention kernel's operands are padded to at most this multiple."""


def count_program_bytes(program: jax.stages.Compiled) -> int:
    """Return the compiler's figure for the memory of one device while `program` runs."""
    analysis = program.memory_analysis()
    assert analysis is not None
    outputs = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return analysis.argument_size_in_bytes + outputs + analysis.temp_size_in_bytes


def count_shard_bytes(arrays: Any) -> int:
    """Return the bytes that one device holds of a tree of sharded, abstract arrays."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(arrays)
    )


def state_bytes(
    blueprint: Blueprint, optimizer: OptimizerSettings, mesh: MeshShape
) -> dict[str, int]:
    sizes = {"weights": 0, "gradients": 0, "optimizer": 0}
    for spec in blueprint.specs.values():
        size = 4 * math.prod(spec.shape) // mesh.shards(spec)
        sizes["weights"] += size
        sizes["gradients"] += size
        sizes["optimizer"] += size * (1 if rule_of(optimizer, spec) == "muon" else 2)
    return sizes


class Footprint:
    """The estimate for one model and mesh, at any microbatch count."""

    def __init__(
        self,
        blueprint: Blueprint,
        optimizer: OptimizerSettings,
        mesh: MeshShape,
        rows: int,
        platform: str,
    ) -> None:
        """Prepare it for `rows` on each device of `platform`. Nothing is traced yet."""
        self.blueprint = blueprint
        self.model = blueprint.objective.model
        self.mesh = mesh
        self.rows = rows
        self.platform = platform
        self.state = state_bytes(blueprint, optimizer, mesh)
        self.kernels: set[str] = set()
        self._peaks: dict[int, float] = {}

    def parts(self, microbatches: int) -> dict[str, int]:
        objective = self.blueprint.objective
        if microbatches not in self._peaks:
            self._peaks[microbatches] = max(
                self._estimate_peak(part, microbatches) for part in self.blueprint.parts.values()
            )
        carry = jax.tree.leaves(jax.eval_shape(lambda: objective.initial_carry(self.rows, True)))
        carry_bytes = sum(x.size * x.dtype.itemsize for x in carry)
        if microbatches > 1:  # the loop over microbatches reads a reordered copy
            carry_bytes *= 2
        gathered = self._count_gathered_bytes()
        return self.state | {
            "gathered": gathered,
            "carry": carry_bytes,
            "activations": max(0, round(self._peaks[microbatches]) - gathered),
        }

    def total(self, microbatches: int) -> int:
        return sum(self.parts(microbatches).values())

    def _count_gathered_bytes(self) -> int:
        """Return the bytes of the largest weight of a layer, and its gradient, while whole."""
        if self.mesh.fsdp == 1:
            return 0
        unsharded = self.mesh._replace(fsdp=1)
        sizes = (
            math.prod(spec.shape[spec.axes.count("layers") :]) // unsharded.shards(spec)
            for spec in self.blueprint.specs.values()
        )
        return 2 * 4 * max(sizes)

    def _estimate_peak(self, blueprint: Blueprint, microbatches: int) -> float:
        """Return the most that a step holds beside the state and one copy of the gradients."""
        graph = self._trace(blueprint, self.rows // microbatches)
        if microbatches == 1:
            if self.platform != "cpu":
                graph.schedule_independent_outputs_first()
            return max(0, estimate_peak_bytes(graph, self._count_bytes) - self.state["gradients"])
        # Each gradient is added to its accumulator as soon as it is computed.
        graph.outputs = []
        peak = estimate_peak_bytes(graph, self._count_bytes)
        if not self.model.scans:  # the loop over microbatches takes a copy of each layer
            stacks = [spec for spec in blueprint.specs.values() if spec.axes[:1] == ("layers",)]
            peak += sum(4 * math.prod(spec.shape) / self.mesh.shards(spec) for spec in stacks)
        return peak

    def _trace(self, blueprint: Blueprint, row_count: int) -> Graph:
        """Trace the gradient of one device's `row_count` rows, with whole weights."""
        # On a mesh the model gathers its weights, and takes these rows for those of all devices.
        mesh = MeshShape(fsdp=min(self.mesh.fsdp, 2), tensor=self.mesh.tensor)
        if mesh.fsdp > 1:
            blueprint = blueprint.with_model(logits_at_once=self.model.most_logits // 2 or 1)
        weights = jax.eval_shape(blueprint.unstack, blueprint.abstract())
        with (
            jax.sharding.use_abstract_mesh(mesh.abstract()),
            noting_kernels(self.kernels, fused=_mimic_fused_kernel),
        ):
            traced = jax.make_jaxpr(jax.grad(loss_of(blueprint, row_count)))(weights)
        jaxpr, used_inputs = partial_eval.dce_jaxpr(traced.jaxpr, True)
        graph = Graph(jaxpr, self.platform, is_weight=[True] * sum(used_inputs))
        graph.mark_gradients(graph.outputs)
        return graph

    def _count_bytes(self, value: Value) -> float:
        """Return the bytes that one device holds of `value`."""
        size = value.array.size * value.array.dtype.itemsize
        if value.is_weight:
            return size / (self.mesh.fsdp * self.mesh.tensor)
        if value.array.shape[-1:] == (self.model.width,):
            # Tensor shards split all but the residual stream, which is half of these arrays.
            return size * (1 + 1 / self.mesh.tensor) / 2
        return size / self.mesh.tensor


def _mimic_fused_kernel(problem: Problem) -> Heads:
    """Trace like a fused attention kernel, whose library this machine may not have."""
    bias = problem.compute_bias()
    if bias is not None:
        shape = (*bias.shape[:2], problem.q.shape[2], problem.k.shape[2])
        bias = jnp.broadcast_to(bias.astype(problem.v.dtype), shape)
    operands = (problem.shift_queries(), problem.k, problem.v, bias)
    padded = jax.tree.map(lambda x: pad_to_multiple(x, KERNEL_TILE_SIZE, 2, 3), operands)
    _, _, query_count, head_dim = problem.q.shape
    return _call_kernel(padded)[:, :, :query_count, :head_dim]


def _call_opaquely(results: Any, *operands: Any) -> Any:
    """Trace one unfusible operation whose results are shaped like `results`. It is never run."""
    return jax.pure_callback(lambda *_: None, results, *operands)


@jax.custom_vjp
def _call_kernel(operands: tuple) -> Heads:
    return _call_opaquely(operands[0], operands)


def _call_kernel_forward(operands: tuple) -> tuple[Heads, tuple]:
    output = _call_kernel(operands)
    return output, (operands, output)


def _call_kernel_backward(residuals: tuple, gradient: Heads) -> tuple:
    q, k, v, bias = residuals[0]
    if bias is None:
        return (_call_opaquely((q, k, v, None), residuals, gradient),)
    # The kernel writes a gradient for every score, even if the rows share the bias.
    scores = jax.ShapeDtypeStruct((*q.shape[:3], k.shape[2]), bias.dtype)
    *gradients, score_gradient = _call_opaquely((q, k, v, scores), residuals, gradient)
    shared_axes = [axis for axis, size in enumerate(bias.shape) if size == 1]
    bias_gradient = jax.lax.reduce_sum(score_gradient, shared_axes).reshape(bias.shape)
    return ((*gradients, bias_gradient),)


_call_kernel.defvjp(_call_kernel_forward, _call_kernel_backward)
