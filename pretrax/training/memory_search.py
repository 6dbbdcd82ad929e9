"""Chooses the microbatch count and the rematerialization from the compiler's memory analysis.

The estimate proposes a candidate. Each compilation accepts or rejects it, and calibrates the
estimate for the next proposal. The chosen stepper keeps its compiled programs for the run.
"""

import bisect
import gc
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from pretrax.training import hosts
from pretrax.training.memory import count_program_bytes, count_shard_bytes
from pretrax.training.planning import REMATERIALIZING, USABLE_MEMORY, Plan
from pretrax.training.step import Stepper

ASSUMED_EXCESS = 1.5
"""A program that the compiler refuses is assumed to need this multiple of the usable memory."""


class Choice(NamedTuple):
    plan: Plan
    stepper: Stepper
    required_bytes: float
    """The largest need of a device in training or validation. Infinite if compilation failed."""
    fits: bool


def get_free_bytes(plan: Plan) -> float:
    """Return what JAX may still allocate on the fullest device of any process."""
    gc.collect()  # an earlier run in this process may have left arrays in reference cycles
    statistics = [device.memory_stats() or {} for device in jax.local_devices()]
    used_bytes = max(entry.get("bytes_in_use", 0) for entry in statistics)
    return -_reduce_maximum(used_bytes - plan.device.memory)


def search_memory(
    plan: Plan,
    free_bytes: float,
    *,
    stored_microbatches: int = 0,
    validates: bool = True,
    devices: Sequence[jax.Device] | None = None,
) -> Choice:
    """Return the fastest choice that is found to fit `free_bytes`, or else the smallest.

    A resumed run keeps `stored_microbatches` if that fits. If `validates`, the validation step
    must fit too. All processes of a run must call this together, and get the same choice.
    """
    usable_bytes = USABLE_MEMORY * free_bytes
    remaining = _list_candidates(plan, stored_microbatches)
    best: Choice | None = None
    index = _find_first_fit(remaining, usable_bytes)
    while True:
        index = min(index, len(remaining) - 1)
        choice = _compile_candidate(remaining[index], usable_bytes, validates, devices)
        if choice.fits:
            best = choice
            remaining = remaining[:index]
        else:
            remaining = remaining[index + 1 :]
        if not remaining:
            return best or choice

        required_bytes = choice.required_bytes
        if math.isinf(required_bytes):
            required_bytes = ASSUMED_EXCESS * usable_bytes
        correction = required_bytes / choice.plan.footprint.total(choice.plan.microbatches)
        index = _find_first_fit(remaining, usable_bytes / correction)
        if best and index == len(remaining):
            return best


def _list_candidates(plan: Plan, stored_microbatches: int) -> list[Plan]:
    """List what the config allows, by preference: more microbatches cost less than recomputing."""
    counts = plan.microbatch_counts
    if stored_microbatches in counts:
        counts = counts[counts.index(stored_microbatches) :]
    plans = [plan]
    if plan.config.model.rematerialize == "auto":
        plans = [plan.with_rematerialization(policy) for policy in REMATERIALIZING]
    return [variant.with_microbatches(count) for variant in plans for count in counts]


def _find_first_fit(candidates: list[Plan], usable_bytes: float) -> int:
    """Return the index of the first candidate that is estimated to fit, or `len(candidates)`."""

    def is_estimated_to_fit(plan: Plan) -> bool:
        return plan.fits(plan.microbatches, usable_bytes)

    start = 0
    for _, group in itertools.groupby(candidates, lambda plan: plan.rematerialization):
        stop = start + len(list(group))
        index = bisect.bisect(candidates, False, start, stop, key=is_estimated_to_fit)
        if index < stop:
            return index
        start = stop
    return len(candidates)


def _compile_candidate(
    plan: Plan, usable_bytes: float, validates: bool, devices: Sequence[jax.Device] | None
) -> Choice:
    stepper = plan.stepper(devices=devices)
    programs = (stepper.compile_step(part) for part in stepper.parts)
    required_bytes = _measure_programs(programs)
    if validates and required_bytes <= usable_bytes:
        # The optimizer's state and the training carry stay on the device during validation.
        resident_bytes = count_shard_bytes(stepper.abstract_state._replace(weights={}))
        programs = (stepper.compile_validation(part) for part in stepper.parts)
        required_bytes = max(required_bytes, resident_bytes + _measure_programs(programs))
    return Choice(plan, stepper, required_bytes, required_bytes <= usable_bytes)


def _measure_programs(programs: Iterator[jax.stages.Compiled]) -> float:
    """Return the largest memory of `programs`, which are compiled on demand, on any process."""
    required_bytes: float
    try:
        required_bytes = max(map(count_program_bytes, programs))
    except jax.errors.JaxRuntimeError as error:
        # A TPU's compiler refuses such a program, and a GPU's autotuner may fail to allocate.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        required_bytes = math.inf
    return _reduce_maximum(required_bytes)


def _reduce_maximum(value: float) -> float:
    """Return the maximum of `value` over the processes of the run."""
    if not hosts.are_several():
        return value
    return float(multihost_utils.process_allgather(np.float32(value)).max())
