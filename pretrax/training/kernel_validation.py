"""Checks a run's fused attention kernels once for each device kind and set of library versions."""

import importlib.metadata
import re
from functools import partial

import jax
import jax.numpy as jnp

from pretrax.cache import cache_folder
from pretrax.data.entries import digest_of
from pretrax.errors import PretraxError
from pretrax.models import kernels
from pretrax.models.attention_inputs import Heads, Problem
from pretrax.models.kernel_check import (
    BFLOAT16_TOLERANCE,
    AttentionCase,
    create_problem,
    measure_error,
)
from pretrax.terminal import console
from pretrax.training import costs
from pretrax.training.blueprint import Blueprint

KERNEL_PACKAGES = re.compile(r"pretrax|jax|jaxlib|jax.cuda.*|libtpu|nvidia.cudnn.*")


def validate_kernels(blueprint: Blueprint) -> None:
    """Raise PretraxError if a fused kernel that `blueprint` uses differs from the reference."""
    model = blueprint.objective.model
    if model.dtype != jnp.bfloat16 or model.fused_kernel not in kernels.FUSED_KERNELS:
        return
    environment = _describe_environment()
    for name, case in list_fused_cases(blueprint):
        marker_path = cache_folder("validated-kernels") / digest_of([environment, name, case])
        if marker_path.exists():
            continue
        console.print(f"Checking the {name} attention kernel against the reference.")
        _validate_kernel(name, case)
        marker_path.touch()


def list_fused_cases(blueprint: Blueprint) -> list[tuple[str, AttentionCase]]:
    """Return each distinct call of a fused kernel in training or validation, with its name."""
    cases: dict[tuple[str, AttentionCase], None] = {}

    def record_call(problem: Problem) -> Heads:
        name = kernels.choose(problem, blueprint.objective.model)
        cases[name, AttentionCase.from_problem(problem)] = None
        return problem.shift_queries()

    with kernels.noting_kernels(set(), fused=record_call):
        for part in blueprint.parts.values():
            for training in (True, False):
                jax.eval_shape(costs.loss_of(part, 1, training), part.abstract())
    return list(cases)


def _validate_kernel(name: str, case: AttentionCase) -> None:
    fallback = "cudnn" if name == "mosaic" else "xla"
    describe_failure = partial(
        "The {name} attention kernel {failure} on this {device} with jax {version}. Set "
        "model.attention={fallback}, or install other versions of JAX and its device "
        "libraries.".format,
        name=name,
        device=jax.local_devices()[0].device_kind,
        version=jax.__version__,
        fallback=fallback,
    )
    try:
        error = measure_error(kernels.FUSED_KERNELS[name], create_problem(case, "bfloat16"))
    except Exception as exception:
        if "RESOURCE_EXHAUSTED" in str(exception):
            raise
        cause = str(exception).strip().partition("\n")[0][:200]
        raise PretraxError(describe_failure(failure=f"fails ({cause})")) from exception
    if not error < BFLOAT16_TOLERANCE:
        failure = f"differs from the reference by {error:.2g} (tolerance {BFLOAT16_TOLERANCE})"
        raise PretraxError(describe_failure(failure=failure))


def _describe_environment() -> list[str]:
    device = jax.local_devices()[0]
    versions = [
        f"{package.name} {package.version}"
        for package in importlib.metadata.distributions()
        if KERNEL_PACKAGES.fullmatch(package.name or "")
    ]
    return [device.device_kind, device.client.platform_version, *sorted(versions)]
