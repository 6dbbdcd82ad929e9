"""Which arms are equals: those with one tokenizer, one text, one start and one budget."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pretrax.studies.arms import Arm, Run
from pretrax.studies.stored_costs import has_executed_flops
from pretrax.training.losses import labelled

TOLERANCE = 0.02
MIN_EQUAL_STEPS = round(1 / TOLERANCE)
"""With fewer, rounding a budget to whole steps can exceed the tolerance."""
UNITS = {
    "flops": "FLOPs",
    "charged_flops": "FLOPs as an earlier version charged them",
    "tokens": "tokens",
    "seconds": "seconds",
}


def cost_of(arm: Arm) -> dict[str, Any]:
    """The means over its finished runs. An imported model has none."""
    results = [run.result for run in arm.finished if run.result]

    def mean(values: Sequence[float]) -> float | None:
        return statistics.fmean(values) if values else None

    return {
        **{
            key: mean([r[key] for r in results if r.get(key) is not None])
            for key in ("parameters", "steps", "tokens", "flops", "optimizer_flops", "epochs")
        },
        "seconds": mean([result["train_seconds"] for result in results]),
        "predicted": mean([_predicted(result) for result in results]),
    }


def _predicted(result: dict[str, Any]) -> float:
    """A token that two terms of one part predict counts once."""
    targets = result["targets"].items()
    return sum(
        max((count for term, count in targets if term.startswith(labelled(part, ""))), default=0)
        for part in result.get("parts", [""])
    )


def _budget(arm: Arm) -> dict[str, float]:
    """In each unit that it can be matched by. Steps are no common unit, so two others stand in."""
    if seconds := arm.settings["train.seconds"]:
        return {"seconds": seconds}
    cost = cost_of(arm)
    is_executed = all(has_executed_flops(run.result) for run in arm.finished)
    budget = {"flops" if is_executed else "charged_flops": cost["flops"]}
    if not arm.settings["train.flops"]:
        budget["tokens"] = cost["tokens"]
    return {unit: size for unit, size in budget.items() if size}


def _conditions(arm: Arm) -> dict[str, Any]:
    run = arm.finished[0]
    return {
        "tokenizer": run.origin["tokenizer"],
        "data": (run.origin["data"], run.list_scored_texts()),
        "starting weights": run.origin["starting weights"],
    }


def exclude_unlike_runs(arm: Arm) -> None:
    """Exclude each finished run that differs from the first in more than its seed."""

    def describe_run(run: Run) -> dict[str, Any]:
        steps = None if arm.settings["train.seconds"] else run.steps
        return run.origin | {"steps": steps, "test text": run.list_scored_texts()}

    for run in arm.finished[1:]:
        first_run = arm.finished[0]
        expected = describe_run(first_run)
        if names := [name for name, value in describe_run(run).items() if value != expected[name]]:
            run.status = "excluded"
            run.reason = f"It differs from seed {first_run.seed} in its {', '.join(names)}."


@dataclass
class Group:
    arms: list[Arm]
    conditions: dict[str, Any]
    budgets: list[dict[str, float]]

    def unit(self, *others: dict[str, float]) -> str | None:
        """The first in which its budgets, and any `others`, agree."""
        for unit in UNITS:
            sizes = [budget.get(unit, 0) for budget in (*self.budgets, *others)]
            if sizes and 0 < max(sizes) <= (1 + TOLERANCE) * min(sizes):
                return unit
        return None

    def budget(self) -> str:
        if not (unit := self.unit()):
            return "an unknown budget" if self.budgets else "a budget of its own"
        return f"{statistics.fmean(budget[unit] for budget in self.budgets):.3g} {UNITS[unit]}"


def groups_of(arms: Sequence[Arm]) -> list[Group]:
    groups: list[Group] = []
    for arm in sorted((arm for arm in arms if arm.finished), key=lambda arm: arm.is_baseline):
        conditions, budget = _conditions(arm), _budget(arm)
        alike = (group for group in groups if group.conditions == conditions)
        group = next((group for group in alike if arm.is_baseline or group.unit(budget)), None)
        if group is None:
            groups.append(group := Group([], conditions, []))
        group.arms.append(arm)
        group.budgets += [] if arm.is_baseline else [budget]
    return groups


def differences_between(groups: Sequence[Group]) -> list[str]:
    """What keeps the groups apart."""
    found = []
    for index, group in enumerate(groups):
        for other in groups[:index]:
            differing = [k for k, value in group.conditions.items() if value != other.conditions[k]]
            # Token stores differ with their tokenizer, so then only the amount of text can tell.
            if "tokenizer" in differing and _text_sizes(group) == _text_sizes(other):
                differing = [name for name in differing if name != "data"]
            found += differing + ["budget"] * bool(group.budgets and not group.unit(*other.budgets))
    return list(dict.fromkeys(found))


def _text_sizes(group: Group) -> list[int]:
    parts = group.arms[0].finished[0].result.get("data", {})
    return [part["text_bytes"] for part in parts.values()]
