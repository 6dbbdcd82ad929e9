"""What a sweep comes to on this machine and this text: budgets, identities and devices.

It runs in a process of its own, so that the sweep's main process never holds an accelerator.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

from pretrax.data.entries import digest_of
from pretrax.errors import PretraxError, about
from pretrax.studies.design import Arm, Design, Values
from pretrax.studies.measures import Measure
from pretrax.studies.stored_costs import StoredBudget
from pretrax.studies.tables import amount
from pretrax.terminal import console, printable
from pretrax.training.config import Config
from pretrax.training.costs import matrix_rate
from pretrax.training.inputs import Inputs
from pretrax.training.planning import Plan, plan_without_text
from pretrax.training.resuming import MAY_CHANGE, fingerprint_inputs
from pretrax.training.settings import BUDGETS
from pretrax.training.stored_code import fingerprint_code
from pretrax.user_code.trust import allow_stored_code

USUAL_EFFICIENCY = 0.4
"""The share of a device's matrix rate that a dry run expects training to reach."""


@dataclass(frozen=True)
class PlannedArm:
    name: str
    values: Values
    folder: str
    """Changes with whatever would change the arm's results, but for the rate and the seed."""
    steps: int | None
    tokens: int | None
    flops: float | None
    optimizer_flops: float | None
    epochs: float | None
    rate: float
    fingerprints: dict[str, Any]
    """Of its inputs, by setting. Each trial checks them."""
    stored_steps: int | None
    """Those of its stored runs, if an earlier count of FLOPs turned the budget into them."""


@dataclass(frozen=True)
class Survey:
    arms: list[PlannedArm]
    platform: str
    devices: int
    flops_per_second: float | None


def survey(
    design: Design,
    choose_by: list[Measure],
    dry: bool,
    stored_budgets: Mapping[str, StoredBudget] = {},
) -> Survey:
    """Tokenizes the text, once for all arms. A `dry` one reads none."""
    budget = {name: design.base["train"][name] for name in BUDGETS}
    is_in_steps = not any(list(budget.values())[1:])
    if is_in_steps and not all(arm.own_budget for arm in design.arms):
        plan = plan_without_text(_on_one_device(Config.parse(design.base)))
        budget["flops"] = budget["steps"] * plan.flops_per_step
    arms, scorings, described = [], set(), set()
    for arm in design.arms:
        if not arm.own_budget:
            arm = replace(arm, values=arm.values | {"train": arm.values["train"] | budget})
        with about(f"In the arm {arm.name}"):
            config, identity = _on_one_device(Config.parse(arm.values)), []
            fingerprints = {}
            if dry:
                plan = plan_without_text(config)
            else:
                with allow_stored_code(design.trust_code):
                    inputs = Inputs(config, remove_copies=design.removes_copies)
                fingerprints = fingerprint_inputs(config, inputs)
                if is_in_steps and not arm.own_budget:
                    arm = _restore_budget(arm, inputs, stored_budgets)
                plan, identity = (
                    Plan(config, inputs.vocabulary, epoch=inputs.epoch),
                    _identity(arm, inputs),
                )
                if inputs.describe() not in described:
                    described.add(inputs.describe())
                    console.print(inputs.describe())
            arms.append(_planned(arm, plan, identity, fingerprints, stored_budgets))
            if not dry and arms[-1].steps:
                console.print(printable(_describe_costs(arms[-1])))
        scorings.add(plan.objective.main.scoring(plan.blueprint.bind(plan.blueprint.abstract())))
    if any(m.source == "likelihood" for m in choose_by) and (
        len(choose_by) > 1 or scorings not in ({"likelihood"}, {"pseudo_likelihood"})
    ):
        raise PretraxError(
            "The likelihood can choose rates only by itself, and only if every arm has the same "
            "kind. Set sweep.choose_by=word_order,retrieval."
        )
    rate = USUAL_EFFICIENCY * matrix_rate() if dry else None
    return Survey(arms, jax.default_backend(), jax.local_device_count(), rate)


def _on_one_device(config: Config) -> Config:
    """The mesh of the machine that will train is not known here, and changes no count."""
    return replace(config, mesh=config.mesh.replace(data=1, fsdp=1, tensor=1))


def _identity(arm: Arm, inputs: Inputs) -> list[Any]:
    """Settings at their defaults are left out, so that a new setting moves no folder."""
    config = Config.parse(arm.values)
    varied = {key for key in arm.varied if not key.startswith("data.")}  # text goes by content
    defaults = Config.parse({"objective": {"name": config.objective_name}}).dotted()
    skipped = {*(MAY_CHANGE - varied), "optimizer.lr", "train.seed", "objective.name"}
    settings = {k: v for k, v in config.dotted().items() if k not in skipped and v != defaults[k]}
    name = fingerprint_code(config.list_snapshots(), dependencies=False) or config.objective_name
    test = inputs.corpus.test and inputs.corpus.test.fingerprint
    text = {key: inputs.fingerprints()[key] for key in ("data.train", "data.valid")}
    return [name, settings, text, test]


def _name_directory(arm: Arm, identity: list[Any]) -> str:
    objective = re.sub(r".*/|\W", "", arm.values["objective"]["name"])[:40]
    return f"{objective}-{digest_of(identity)[:10]}"


def _restore_budget(arm: Arm, inputs: Inputs, stored_budgets: Mapping[str, StoredBudget]) -> Arm:
    """Return `arm` with the FLOPs that the base's steps were charged when its stored runs began."""
    for flops in {budget.flops for budget in stored_budgets.values()}:
        train = arm.values["train"] | {"flops": flops}
        stored_arm = replace(arm, values=arm.values | {"train": train})
        if _name_directory(arm, _identity(stored_arm, inputs)) in stored_budgets:
            return stored_arm
    return arm


def _planned(
    arm: Arm,
    plan: Plan,
    identity: list[Any],
    fingerprints: dict[str, Any],
    stored_budgets: Mapping[str, StoredBudget],
) -> PlannedArm:
    directory_name = _name_directory(arm, identity)
    stored_budget = stored_budgets.get(directory_name)
    stored_steps = stored_budget.steps if stored_budget else None
    steps = stored_steps or plan.steps()
    return PlannedArm(
        name=arm.name,
        values=arm.values,
        folder=directory_name,
        **plan.count_budget_costs(steps),
        rate=plan.rate(steps or plan.config.train.steps),
        fingerprints=fingerprints,
        stored_steps=stored_steps,
    )


def _describe_costs(arm: PlannedArm) -> str:
    return (
        f"{arm.name}: {arm.steps:,} steps, {amount(arm.epochs)} epochs, {amount(arm.flops)} model "
        f"FLOPs, {amount(arm.optimizer_flops)} optimizer FLOPs"
    )
