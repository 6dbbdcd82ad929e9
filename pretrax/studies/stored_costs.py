"""The costs and budgets of runs from before FLOPs were counted as executed."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pretrax.data.tokenizer import vocabulary_of
from pretrax.errors import PretraxError
from pretrax.studies.arms import Arm, Run
from pretrax.studies.sweep_folder import SweepRecord
from pretrax.training.diagnosis import is_fine_tuned
from pretrax.training.planning import Plan
from pretrax.training.run_folder import RunFolder
from pretrax.training.settings import MeshSettings
from pretrax.training.stored import StoredRun


class StoredBudget(NamedTuple):
    flops: float
    steps: int


def read_stored_budgets(sweep_path: Path, record: SweepRecord | None) -> dict[str, StoredBudget]:
    """Return, by arm directory, the FLOPs budgets that the earlier count turned into steps.

    Further runs of such an arm take the same steps, so that they are seeds of one recipe.
    """
    budgets = {}
    for arm in record.arms if record else ():
        flops = arm.values["train"]["flops"]
        config_file = min(sweep_path.glob(f"runs/{arm.folder}/*/config.json"), default=None)
        if flops and config_file and not arm.charges_executed_flops:
            budgets[arm.folder] = StoredBudget(flops, RunFolder(config_file.parent).read()[1].steps)
    return budgets


def has_executed_flops(result: dict[str, Any]) -> bool:
    """Return whether a result's "flops" are the executed ones."""
    return "optimizer_flops" in result


def recount_costs(arm: Arm) -> None:
    """Replace the FLOPs that the runs of `arm` were charged with those that they executed.

    A run that cannot be opened keeps its result, which `has_executed_flops` tells apart.
    """
    costs_by_steps: dict[int, dict[str, Any]] = {}
    for run in arm.finished:
        if not run.result or has_executed_flops(run.result):
            continue
        with contextlib.suppress(PretraxError):
            if run.steps not in costs_by_steps:
                costs_by_steps[run.steps] = _count_costs(run)
            run.result |= {"charged_flops": run.result["flops"]} | costs_by_steps[run.steps]


def _count_costs(run: Run) -> dict[str, Any]:
    result = run.result
    if not run.steps:
        return {"optimizer_flops": 0}
    if is_fine_tuned(result):  # Fine-tuning's batch shape is not stored.
        return {"optimizer_flops": None, "epochs": run.steps / result["steps_per_epoch"]}
    stored = StoredRun(run.folder.path)
    config = replace(stored.config, mesh=MeshSettings(data=1, fsdp=1))
    sources = [part for name, part in result.get("data", {}).items() if name.startswith("train")]
    steps_per_epoch = run.steps * sum(part["tokens"] for part in sources) / result["tokens"]
    return Plan(config, vocabulary_of(stored.tokenizer), epoch=steps_per_epoch).count_costs(
        run.steps
    )
