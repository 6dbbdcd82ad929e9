"""`pretrax sweep`: search each arm's rate, then run its seeds."""

import itertools
import math
import shlex
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import loky

from pretrax.configs.sweeps.settings import SweepSettings
from pretrax.errors import PretraxError, about
from pretrax.evaluation.yardsticks import STANDARD
from pretrax.files import locked
from pretrax.studies.design import Design
from pretrax.studies.launchers import Launcher, Local, Slurm
from pretrax.studies.measures import Measure, check_apart, measures_of
from pretrax.studies.places import local_places
from pretrax.studies.scorecards import UNTRAINED, Scorecard
from pretrax.studies.stored_costs import StoredBudget, read_stored_budgets
from pretrax.studies.survey import PlannedArm, Survey, survey
from pretrax.studies.sweep_folder import ArmRecord, SweepFolder, SweepRecord
from pretrax.studies.trials import Ending, Trial, ending_of
from pretrax.studies.verdicts import describe_rounding
from pretrax.terminal import console, printable
from pretrax.training.config import Config
from pretrax.training.diagnosis import select_step
from pretrax.training.resuming import check_code, check_initial_weights, check_settings
from pretrax.training.run_folder import RunFolder
from pretrax.training.stored_code import replace_code_paths, write_snapshot
from pretrax.training.stored_paths import make_paths_absolute
from pretrax.user_code.snapshot import Snapshot
from pretrax.user_code.trust import record_trust

SEARCH_SEED = 2**31
"""No reported run has it, so the luck that made a rate win is in no result."""


def estimate(sweep: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The arms and what they will cost. Reads no corpus and writes nothing."""
    design = Design.of(sweep, overrides)
    settings, surveyed = design.settings, _surveyed(design, _measures(design)[1], True)
    arms: list[dict[str, Any]] = []
    for arm in surveyed.arms:
        rates = _grid(arm, settings)
        runs = settings.seeds + (len(rates) if len(rates) > 1 else 0)
        all_flops = (arm.flops or 0) + (arm.optimizer_flops or 0)
        seconds = arm.values["train"]["seconds"] or all_flops / (surveyed.flops_per_second or 1)
        counts = {
            key: getattr(arm, key)
            for key in ("steps", "tokens", "flops", "optimizer_flops", "epochs")
        }
        arms.append({"name": arm.name, "runs": runs, "rates": rates, **counts, "seconds": seconds})
    totals = {
        key: sum(arm["runs"] * (arm[key] or 0) for arm in arms)
        for key in ("flops", "optimizer_flops", "seconds")
    }
    return {
        "arms": arms,
        "runs": sum(arm["runs"] for arm in arms),
        **totals,
        "platform": surveyed.platform,
        "notes": _describe_rounding(surveyed),
    }


def _describe_rounding(surveyed: Survey) -> list[str]:
    arms = [vars(arm) for arm in surveyed.arms if arm.values["train"]["flops"]]
    return list(describe_rounding(arms))


def run_sweep(
    sweep: Any,
    workdir: str | Path,
    overrides: Mapping[str, Any],
    workers: int | None,
    slurm: Mapping[str, Any] | None,
) -> None:
    folder, design = SweepFolder(workdir), Design.of(sweep, overrides)
    if workers is not None and workers < 1:
        raise PretraxError("Give 1 or more workers.")
    earlier, cluster = folder.read(), slurm is not None and Slurm(folder.logs, slurm, workers)
    if earlier:
        design = replace(design, removes_copies=earlier.removes_copies)
    settings = design.settings
    measures, choose_by = _measures(design)
    snapshots = [Config.parse(arm.values).list_snapshots() for arm in design.arms]
    surveyed = _surveyed(design, choose_by, False, read_stored_budgets(folder.path, earlier))
    for note in _describe_rounding(surveyed):
        console.print(printable(note))
    arms = [
        ArmRecord(
            arm.name,
            arm.folder,
            make_paths_absolute(arm.values),
            _grid(arm, settings),
            charges_executed_flops=arm.stored_steps is None,
        )
        for arm in surveyed.arms
    ]
    _check_distinct(arms)
    _check_continues(folder, earlier, arms)
    _check_earlier_runs(folder, arms)
    for arm in arms:
        _recall_rate(arm, earlier.arms if earlier and earlier.choose_by == choose_by else [])
    options = [f"--workers={workers}"] * (workers is not None)
    if slurm is not None:
        options += ["--slurm", *(k if v is True else f"{k}={v}" for k, v in slurm.items())]
    command = _command(sweep, workdir, overrides, options)
    record = SweepRecord(
        command, settings.model_dump(mode="json"), measures, choose_by, arms, design.removes_copies
    )
    each = max(math.prod(size or 1 for size in arm.values["mesh"].values()) for arm in arms)
    places = [] if cluster else local_places(surveyed.platform, surveyed.devices, each, workers)
    with locked(folder.path, "running a sweep"):
        folder.write(record)
        launcher = cluster or Local(folder.logs, places)
        launcher.settle()
        templates = [
            _create_template(folder, arm, planned, code, design.trust_code)
            for arm, planned, code in zip(arms, surveyed.arms, snapshots, strict=True)
        ]
        _search(record, templates, launcher)
        folder.write(record)
        seeds = [
            _seeds(record, arm, template) for arm, template in zip(arms, templates, strict=True)
        ]
        _launch(launcher, list(itertools.chain(*seeds)), "Seeds")


def _measures(design: Design) -> tuple[list[Measure], list[Measure]]:
    """Those that are reported, and those that choose the rate."""
    settings = design.settings
    translating = [Config.parse(arm.values).draft.main.reads_pairs for arm in design.arms]
    if all(translating) and settings.choose_by == SweepSettings().choose_by:
        settings = settings.replace(choose_by=["translation"])
    options = {"tokens": settings.tokens, "apart": True}
    reported = measures_of(
        [*STANDARD, *["translation"] * any(translating), *settings.tasks], "test", **options
    )
    choosing = (
        measures_of(settings.choose_by, "dev", **options) if len(set(settings.rates)) > 1 else []
    )
    check_apart(choosing, reported)
    return reported, choosing


def _surveyed(
    design: Design,
    choose_by: list[Measure],
    dry: bool,
    stored_budgets: Mapping[str, StoredBudget] = {},
) -> Survey:
    with loky.ProcessPoolExecutor(1) as process:
        return process.submit(survey, design, choose_by, dry, stored_budgets).result()


def _grid(arm: PlannedArm, settings: SweepSettings) -> list[float]:
    """An arm that takes no step has no rate to search."""
    return sorted(
        {float(f"{arm.rate * f:.6g}") for f in (settings.rates if arm.steps != 0 else [1])}
    )


def _check_distinct(arms: Sequence[ArmRecord]) -> None:
    owners: dict[str, str] = {}
    for arm in arms:
        for rate in arm.grid:
            if (owner := owners.setdefault(arm.run(rate, None), arm.name)) != arm.name:
                raise PretraxError(f"The arms {owner} and {arm.name} are the same run. Drop one.")


def _check_continues(
    folder: SweepFolder, earlier: SweepRecord | None, arms: Sequence[ArmRecord]
) -> None:
    """A forgotten override must not start the whole sweep anew."""
    if earlier is None or not any(folder.path.glob("runs/*/*/checkpoints/*")):
        return
    if {arm.folder for arm in earlier.arms}.isdisjoint(arm.folder for arm in arms):
        raise PretraxError(
            f"{folder.path} holds a sweep that has no arm in common with this one: a setting or "
            f"the text differs. Name a new folder, or resume it with: {earlier.command}"
        )


def _check_earlier_runs(folder: SweepFolder, arms: Sequence[ArmRecord]) -> None:
    """Refuse to add trials to runs that had other code or initial weights."""
    for arm in arms:
        config = Config.parse(arm.values)
        for config_file in folder.path.glob(f"runs/{arm.folder}/*/config.json"):
            run = RunFolder(config_file.parent)
            with about(f"In the arm {arm.name}"):
                check_code(run, config)
                check_initial_weights(run, config)


def _recall_rate(arm: ArmRecord, earlier: Sequence[ArmRecord]) -> None:
    """So that what has finished stays in the comparison while other arms search."""
    arm.rate = arm.grid[0] if len(arm.grid) == 1 else None
    for old in earlier:
        if (old.folder, old.grid) == (arm.folder, arm.grid) and old.rate:
            arm.rate, arm.search = old.rate, old.search


def _command(
    sweep: Any, workdir: str | Path, overrides: Mapping[str, Any], options: list[str]
) -> str:
    name = str(sweep) if isinstance(sweep, str | Path) else "FILE.py"
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    return shlex.join(
        ["pretrax", "sweep", "--config", name, "--workdir", str(workdir), *flags, *options]
    )


def _create_template(
    folder: SweepFolder,
    arm: ArmRecord,
    planned: PlannedArm,
    snapshots: Sequence[Snapshot],
    trust_code: bool,
) -> Trial:
    """Return what all trials of `arm` share. They execute a copy of `snapshots` in `folder`."""
    paths = [write_snapshot(folder.path, snapshot) for snapshot in snapshots]
    for snapshot in snapshots:
        record_trust(snapshot)
    values = replace_code_paths(arm.values, paths)
    return Trial(
        arm.name, folder.path, values, [], planned.fingerprints, trust_code, planned.stored_steps
    )


def _trial(
    template: Trial, arm: ArmRecord, rate: float, seed: int | None, measures: list[Measure]
) -> Trial:
    values = template.values | {
        "optimizer": template.values["optimizer"] | {"lr": rate},
        "train": template.values["train"] | {"seed": SEARCH_SEED if seed is None else seed},
    }
    return replace(
        template,
        title=f"{arm.name}, rate {rate:g}" + ("" if seed is None else f", seed {seed}"),
        folder=template.folder / arm.run(rate, seed),
        values=values,
        measures=list(map(tuple, measures)),
    )


def _search(record: SweepRecord, templates: Sequence[Trial], launcher: Launcher) -> None:
    """Sets each arm's rate, unless a run that might have won has failed."""
    grids = [
        [_trial(template, arm, rate, None, record.choose_by) for rate in arm.grid]
        for arm, template in zip(record.arms, templates, strict=True)
    ]
    _launch(launcher, [trial for trials in grids if len(trials) > 1 for trial in trials], "Search")
    for arm, trials in zip(record.arms, grids, strict=True):
        if len(trials) == 1:
            continue
        endings = [ending_of(trial.folder) or Ending("failed") for trial in trials]
        arm.search = [
            _development_score(trial) if ending.status == "finished" else None
            for trial, ending in zip(trials, endings, strict=True)
        ]
        scored = {rate: s for rate, s in zip(arm.grid, arm.search, strict=True) if s is not None}
        if scored and all(ending.status != "failed" for ending in endings):
            arm.rate = max(scored, key=scored.__getitem__)


def _scorecard(trial: Trial) -> Scorecard:
    return Scorecard(RunFolder(trial.folder), [Measure(*measure) for measure in trial.measures])


def _development_score(trial: Trial) -> float:
    """The mean of the yardsticks that apply."""
    scorecard = _scorecard(trial)
    step = select_step(scorecard.folder.result() or {})
    cards = [scorecard.cards(measure)[step] for measure in scorecard.measures]
    if not (scored := [card for card in cards if card["value"] is not None]):
        raise PretraxError(
            f"{scorecard.measures[0].name} cannot choose the rate of {trial.title}. "
            f"{cards[0]['details']['reason']} Name other yardsticks in sweep.choose_by."
        )
    return statistics.fmean(c["value"] if c["higher_is_better"] else -c["value"] for c in scored)


def _seeds(record: SweepRecord, arm: ArmRecord, template: Trial) -> list[Trial]:
    if arm.rate is None:
        return []
    seeds = arm.seeds(record.settings["seeds"])
    trials = [_trial(template, arm, arm.rate, seed, record.measures) for seed in seeds]
    trials[0].points, trials[0].floor = record.settings["points"], True
    return trials


def _is_over(trial: Trial) -> bool:
    ending, result = ending_of(trial.folder), RunFolder(trial.folder).result()
    if ending is None or ending.status != "finished" or result is None:
        return ending is not None and ending.status == "diverged"
    with about(f"In {trial.title}"):  # a default may have changed since
        check_settings(RunFolder(trial.folder), Config.parse(trial.values), extend=False)
    steps = [select_step(result), *[UNTRAINED] * trial.floor]
    return not any(map(_scorecard(trial).missing, steps))


def _launch(launcher: Launcher, trials: Sequence[Trial], stage: str) -> None:
    waiting = [trial for trial in trials if not _is_over(trial)]
    if not waiting:
        return
    console.print(f"{stage}: {len(waiting)} of {len(trials)} runs to do.")
    for trial in waiting:
        trial.end(None)
    for number, (trial, log) in enumerate(launcher.run(waiting), 1):
        if not (ending := ending_of(trial.folder)):
            trial.end(ending := Ending("failed", "Its process was ended from outside, or crashed."))
        detail = f"{ending.reason} See {log}" if ending.status == "failed" else ending.reason
        line = f"{number}/{len(waiting)} {trial.title}: {ending.status}. {detail}"
        console.print(printable(line).rstrip())
