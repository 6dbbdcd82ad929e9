"""What to change when a run does not fit its devices."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import jax

from pretrax.errors import PretraxError
from pretrax.training.memory import state_bytes
from pretrax.training.mesh import MeshShape
from pretrax.training.planning import Plan

MOST_TENSOR_SHARDS = 8
"""More would leave a host, whose links are the only ones fast enough."""


def least_change(plan: Plan) -> str:
    """By the estimate: to the settings, else to the mesh, else more devices."""
    config, size = plan.config, plan.mesh.size
    freed = replace(config, train=config.train.replace(microbatches=None)).with_model(
        rematerialize="auto"
    )
    meshes = [(plan.mesh.data, plan.mesh.fsdp, plan.mesh.tensor)]
    tensors = [t for t in (1, 2, 4, MOST_TENSOR_SHARDS) if config.model.heads % t == 0]
    for devices in (size << doublings for doublings in range(16)):
        meshes += [
            (1, devices // t, t)
            for t in tensors
            if devices % t == 0 and plan.rows % (devices // t) == 0
        ]
    for data, fsdp, tensor in meshes:
        mesh = config.mesh.replace(data=data, fsdp=fsdp, tensor=tensor)
        state = state_bytes(plan.blueprint, config.optimizer, MeshShape(data, fsdp, tensor))
        if sum(state.values()) > plan.usable_bytes:
            continue
        other = Plan(
            replace(freed, mesh=mesh), plan.vocabulary, (plan.rows, plan.length), plan.device
        )
        if other.fits(other.microbatches):
            return _changes(plan, other)
    return "No mesh fits this batch. Lower data.length, or choose a smaller model."


def _changes(plan: Plan, better: Plan) -> str:
    wanted = {
        f"mesh.{axis}": size
        for axis, size in better.mesh._asdict().items()
        if better.mesh != plan.mesh
    }
    if plan.config.train.microbatches:
        wanted["train.microbatches"] = better.microbatches
    if plan.config.model.rematerialize != "auto":
        wanted["model.rematerialize"] = better.objective.model.rematerialize
    settings = ", ".join(f"{name}={value}" for name, value in wanted.items())
    more = (
        f"Use {better.mesh.size:,} devices, and set" if better.mesh.size > plan.mesh.size else "Set"
    )
    return f"{more} {settings}."


def _next_step(plan: Plan) -> str:
    """For a run that the estimate said would fit."""
    rows = plan.rows_per_device
    if more := [n for n in range(2 * plan.microbatches, rows + 1) if rows % n == 0]:
        return f"Set train.microbatches={more[0]}."
    if plan.objective.model.rematerialize != "all":
        return "Set model.rematerialize=all."
    return "Raise mesh.fsdp or mesh.tensor, or lower data.length."


def suggest_remedy(plan: Plan) -> str:
    """Name the settings to change for a step that is known not to fit."""
    if plan.fits(plan.microbatches):
        return _next_step(plan)
    return least_change(plan)


def create_memory_error(plan: Plan, required_bytes: float = math.inf) -> PretraxError:
    """Describe a run that does not fit. Without a finite `required_bytes`, quote the estimate."""
    if math.isinf(required_bytes):
        required_bytes = plan.footprint.total(plan.microbatches)
    return PretraxError(
        f"Out of memory. A step needs about {required_bytes / 2**30:.1f} GiB on each device, and "
        f"{plan.device.name} offers {plan.device.memory / 2**30:.1f} GiB if nothing else is using "
        f"it. {suggest_remedy(plan)}"
    )


@contextlib.contextmanager
def explaining_exhaustion(get_plan: Callable[[], Plan]) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise create_memory_error(get_plan()) from None
