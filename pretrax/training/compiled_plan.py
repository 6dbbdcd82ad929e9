"""What XLA's GPU compiler makes of a config's step: its memory, and an estimate of its time."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from pretrax.errors import PretraxError
from pretrax.models.devices import Device
from pretrax.objectives.baselines.counts import Counted
from pretrax.training import advice, cross_compilation
from pretrax.training.config import Config
from pretrax.training.memory import count_program_bytes
from pretrax.training.memory_search import search_memory
from pretrax.training.planning import Plan, plan_without_text
from pretrax.training.roofline import Kernel, list_kernels

REPORTED_KERNEL_COUNT = 12


class CompiledStep(NamedTuple):
    hlo_text: str
    bytes_per_device: int


class CompiledPlan(NamedTuple):
    steps: dict[str, CompiledStep]
    """By the name of each part of a mixture. Any other objective has one, named ""."""
    microbatches: int
    rematerialization: str
    fits: bool

    @property
    def bytes_per_device(self) -> int:
        return max(step.bytes_per_device for step in self.steps.values())

    def apply_choices(self, plan: Plan) -> Plan:
        """Return `plan` with the microbatch count and the rematerialization that were compiled."""
        return plan.with_rematerialization(self.rematerialization).with_microbatches(
            self.microbatches
        )


def compile_plan(plan: Plan, validates: bool = True) -> CompiledPlan:
    """Choose and compile the steps of `plan` as a run on its device would, without that device.

    If `validates`, the validation step is compiled too, and must fit as well.
    """
    return cross_compilation.run_in_compiler_process(
        plan.device, _compile_config, plan.config.to_dict(), plan.device, plan.mesh.size, validates
    )


def _compile_config(
    settings: dict[str, Any], device: Device, device_count: int, validates: bool
) -> CompiledPlan:
    devices = cross_compilation.create_devices(device, device_count)
    plan = plan_without_text(Config.parse(settings), device, device_count)
    choice = search_memory(plan, device.memory, validates=validates, devices=devices)
    steps = {}
    for part in choice.stepper.parts:
        program = choice.stepper.compile_step(part)
        steps[part] = CompiledStep(program.as_text() or "", count_program_bytes(program))
    return CompiledPlan(steps, choice.plan.microbatches, choice.plan.rematerialization, choice.fits)


def report_compiled(plan: Plan, hlo_path: Path | None) -> dict[str, Any]:
    """Compile `plan`, and return its summary with the entries "compiled", "fits" and "advice"."""
    if isinstance(plan.objective, Counted):
        raise PretraxError(
            f"{plan.config.objective_name} has no training step to compile. Leave out --compile."
        )
    if hlo_path is not None and hlo_path.is_dir():
        raise PretraxError(f"--dump-hlo needs a file name, but {hlo_path} is a directory.")
    if hlo_path is not None:
        hlo_path.parent.mkdir(parents=True, exist_ok=True)
    compiled = compile_plan(plan)
    if hlo_path is not None:
        _write_hlo(compiled, hlo_path)
    plan = compiled.apply_choices(plan)
    return plan.summary() | {
        "compiled": _summarize_steps(plan, compiled),
        "fits": compiled.fits,
        "advice": None if compiled.fits else advice.suggest_remedy(plan),
    }


def _write_hlo(compiled: CompiledPlan, path: Path) -> None:
    """Write the first part's HLO to `path`, and each further part's to STEM.PART.SUFFIX."""
    for index, (part, step) in enumerate(compiled.steps.items()):
        part_path = path.with_stem(f"{path.stem}.{part}") if index else path
        part_path.write_text(step.hlo_text, encoding="utf-8")


def _summarize_steps(plan: Plan, compiled: CompiledPlan) -> dict[str, Any]:
    """Return the "compiled" entry of `pretrax.plan`. Times are means over a mixture's steps."""
    weighted_kernels: list[tuple[float, Kernel]] = []
    for share, step in zip(plan.objective.turns.shares(), compiled.steps.values(), strict=True):
        weighted_kernels += [(float(share), kernel) for kernel in list_kernels(step.hlo_text)]

    category_seconds: dict[str, float] = defaultdict(float)
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    for share, kernel in weighted_kernels:
        category_seconds[kernel.category] += share * kernel.seconds
        labels = {"category": kernel.category, "description": kernel.description}
        group = groups.setdefault(
            (kernel.category, kernel.description), labels | {"launches": 0, "estimated_seconds": 0}
        )
        group["launches"] += share * kernel.launch_count
        group["estimated_seconds"] += share * kernel.seconds

    seconds = sum(category_seconds.values())
    costliest = sorted(groups.values(), key=lambda group: -group["estimated_seconds"])
    assert plan.device.peak is not None
    return {
        "bytes_per_device": compiled.bytes_per_device,
        "estimated_step_seconds": seconds,
        "estimated_tokens_per_second": plan.tokens_per_step / seconds,
        "estimated_mfu": plan.flops_per_step / (seconds * plan.device.peak * plan.mesh.size),
        "estimated_seconds_by_category": dict(
            sorted(category_seconds.items(), key=lambda item: -item[1])
        ),
        "costliest_kernels": costliest[:REPORTED_KERNEL_COUNT],
    }
