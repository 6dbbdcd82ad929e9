"""From a sweep file and overrides to checked arms."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pretrax.configs.loading import SWEEPS, config_from, from_module, get_config
from pretrax.configs.sweeps.settings import SweepSettings
from pretrax.errors import PretraxError, about, suggest
from pretrax.terminal import console
from pretrax.training.config import Config
from pretrax.training.resuming import BUDGET
from pretrax.user_code.trust import is_any_code_allowed

PARTS = ("base", "arms", "shared", "sweep")
MOST_RUNS = 3000

Values = dict[str, dict[str, Any]]
"""A config as plain groups, which can go to another process."""


@dataclass(frozen=True)
class Arm:
    name: str
    values: Values
    own_budget: bool
    """If not, it gets the base's. Where that is in steps, it gets as many FLOPs as they take."""
    varied: tuple[str, ...]
    """The settings that the arm itself gives."""


@dataclass(frozen=True)
class Design:
    settings: SweepSettings
    base: Values
    arms: list[Arm]
    removes_copies: bool = True
    """As in `SweepRecord`."""
    trust_code: bool = field(default_factory=is_any_code_allowed)
    """Whether the sweep's other processes may execute the code of a run that it starts from."""

    @classmethod
    def of(cls, sweep: Any, overrides: Mapping[str, Any]) -> Self:
        """Each layer overrides the one before: the base, `shared`, the arm, `overrides`."""
        parts = _parts(sweep)
        ours = {key: value for key, value in overrides.items() if key.startswith("sweep.")}
        overrides = {key: value for key, value in overrides.items() if key not in ours}
        own = dict(parts["sweep"].items()) | {k.removeprefix("sweep."): v for k, v in ours.items()}
        settings = SweepSettings.parse("sweep", own)
        if len(parts["arms"]) * (settings.seeds + len(settings.rates)) > MOST_RUNS:
            raise PretraxError(f"This sweep has more than {MOST_RUNS:,} runs. Split it.")

        shared = dict(parts["shared"].items())
        # Settings of an objective that only the arms name cannot apply to the base.
        common = (
            {
                k: v
                for k, v in layer.items()
                if not k.startswith("objective.") or "objective.name" in shared
            }
            for layer in (shared, overrides)
        )
        base = _layered(parts["base"], *common).to_dict()
        replaced = set(overrides) | (BUDGET if BUDGET & overrides.keys() else set())
        arms: dict[str, tuple[dict[str, Any], Config, bool]] = {}
        for given in parts["arms"]:
            kept = {key: value for key, value in given.items() if key not in replaced}
            if len(kept) < len(given):
                kept.pop("name", None)  # it may describe what was replaced
            with about(f"In the arm {_label(given)}"):
                config = _arm_config(parts["base"], base, shared, kept, overrides)
                if apart := config.draft.budget_apart:
                    under, over = _without_budget(shared), _without_budget(overrides)
                    config = _arm_config(parts["base"], base, under, kept, over)
            own_budget = apart or bool(BUDGET & {*shared, *kept, *overrides})
            arms.setdefault(repr((config.to_dict(), own_budget)), (kept, config, own_budget))
        if merged := len(parts["arms"]) - len(arms):
            console.print(f"{merged} arms have the settings of an earlier one, and are left out.")

        names = _names([kept for kept, *_ in arms.values()])
        _check_rates([config for _, config, _ in arms.values()], settings)
        listed = zip(names, arms.values(), strict=True)
        return cls(
            settings,
            base,
            [Arm(name, c.to_dict(), own, tuple(kept)) for name, (kept, c, own) in listed],
        )


def _parts(sweep: Any) -> dict[str, Any]:
    if isinstance(sweep, str | Path):
        sweep = from_module(str(sweep), "pretrax.configs.sweeps", SWEEPS)
    parts = {"base": "modern", "shared": {}, "sweep": {}} | dict(sweep.items())
    arms = parts.get("arms")
    if not (isinstance(arms, list | tuple) and arms and all(hasattr(a, "items") for a in arms)):
        raise PretraxError(
            "A sweep needs arms: a list of dicts of settings. Return study(base, arms) from "
            "get_config, as the sweeps in configs/sweeps do."
        )
    for name in parts.keys() - set(PARTS):
        raise PretraxError(f"{name} is not a part of a sweep. {suggest(name, PARTS)}")
    return parts


def _without_budget(layer: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in layer.items() if key not in BUDGET}


def _layered(base: Any, *layers: Mapping[str, Any]) -> Config:
    merged: dict[str, Any] = {}
    for layer in layers:
        if BUDGET & layer.keys():
            merged = _without_budget(merged)
        merged |= layer
    groups = get_config(base) if isinstance(base, str | Path) else base
    return Config.parse(config_from(groups, merged))


def _arm_config(
    source: Any,
    base: Values,
    shared: Mapping[str, Any],
    arm: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> Config:
    if "train.seed" in arm:
        raise PretraxError("Seeds are not an axis. Set sweep.seeds to their number.")
    # An arm with a base of its own still reads the same text through the same tokenizer.
    text = {f"data.{key}": value for key, value in base["data"].items() if key != "length"}
    own = {key: value for key, value in arm.items() if key not in ("name", "base")}
    return _layered(arm.get("base", source), text, shared, own, overrides)


def _label(arm: Mapping[str, Any]) -> str:
    def part(key: str, value: Any) -> str:
        if key == "base":
            return Path(value).name.removesuffix(".py") if isinstance(value, str | Path) else "base"
        if key == "objective.name":
            return Path(value).stem
        return f"{key.partition('.')[2]}={f'{value:g}' if isinstance(value, float) else value}"

    return str(arm.get("name") or " ".join(part(*item) for item in arm.items()) or "base")


def _names(arms: list[dict[str, Any]]) -> list[str]:
    """Where arms share a name, the settings that tell them apart are added, or else a number."""
    names = [_label(arm) for arm in arms]
    for index, arm in enumerate(arms):
        twins = [other for other in arms if _label(other) == names[index]] if "name" in arm else []
        if apart := {k: v for k, v in arm.items() if any(twin.get(k) != v for twin in twins)}:
            names[index] += f" {_label(apart)}"
    counts = Counter(names)
    return [f"{name} ({i})" if counts[name] > 1 else name for i, name in enumerate(names, 1)]


def _check_rates(configs: list[Config], settings: SweepSettings) -> None:
    but_for_rate = {repr(config.dotted() | {"optimizer.lr": None}) for config in configs}
    distinct = {repr(config.dotted()) for config in configs}
    if len(but_for_rate) < len(distinct) and set(settings.rates) != {1}:
        raise PretraxError(
            "Some arms differ only in optimizer.lr, which the search would change. "
            "Set sweep.rates=1, or drop that axis."
        )
