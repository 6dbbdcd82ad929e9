"""Reading sweeps and run folders, finished or not, as arms of scored runs."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pretrax.data.tokenizer import tokenizer_digest
from pretrax.errors import PretraxError
from pretrax.evaluation.likelihood import MOST_TOKENS
from pretrax.evaluation.yardsticks import OF_TEXT, STANDARD
from pretrax.files import local_path
from pretrax.studies.arms import Arm, Run
from pretrax.studies.design import MOST_RUNS
from pretrax.studies.fairness import exclude_unlike_runs
from pretrax.studies.measures import Measure, check_apart, distinct, measures_of
from pretrax.studies.redaction import shorten_paths
from pretrax.studies.run_scoring import score_arms
from pretrax.studies.stored_costs import recount_costs
from pretrax.studies.sweep_folder import ArmRecord, SweepFolder, SweepRecord
from pretrax.studies.trials import Ending, ending_of
from pretrax.training import diagnosis
from pretrax.training.config import GROUPS, dotted
from pretrax.training.resuming import MAY_CHANGE, fingerprint_initial_weights
from pretrax.training.run_folder import RunFolder
from pretrax.training.settings import TrainSettings
from pretrax.training.stored_code import fingerprint_stored_code

CURVE_POINTS = 200
_TOKENIZERS: dict[str, str] = {}
"""Digests, which are slow to make, by the hash of the file."""


@dataclass
class Results:
    arms: list[Arm] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)
    sweeps: list[SweepRecord] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    """Those that make the runs again."""
    notes: list[str] = field(default_factory=list)


def read_results(
    paths: Sequence[str | Path], tasks: Sequence[str | Path], text: str | Path | None
) -> Results:
    """Scores each finished run on whatever it has not been scored on."""
    results, plain = Results(), []
    for path in _folders(paths):
        if not (path / "sweep.json").exists():
            plain.append(path)
        elif record := SweepFolder(path).read():
            results.sweeps.append(record)
            results.commands.append(record.command)
            results.arms += [_of_sweep(path, record, arm) for arm in record.arms]
    if len(plain) > MOST_RUNS:
        raise PretraxError(f"These are more than {MOST_RUNS:,} runs. Compare fewer at once.")
    _add_runs(results, plain)
    names = [arm.name for arm in results.arms]
    for number, arm in enumerate(results.arms, 1):
        arm.name += f" ({number})" * (names.count(arm.name) > 1)
    scoring = score_arms(results.arms, _measures(results, tasks, text))
    results.measures = scoring.measures
    results.notes += scoring.notes
    for arm in results.arms:
        exclude_unlike_runs(arm)
        recount_costs(arm)
    return results


def _folders(paths: Sequence[str | Path]) -> list[Path]:
    """A folder of run folders stands for them."""
    if not paths:
        raise PretraxError("Name a sweep's folder, or run folders.")
    found: list[Path] = []
    for path in (local_path(each) for each in paths):
        is_one = (path / "config.json").exists() or (path / "sweep.json").exists()
        inside = [] if is_one else sorted(file.parent for file in path.glob("*/tokenizer.json"))
        found += [folder for folder in inside if (folder / "checkpoints").exists()] or [path]
    return list({path.resolve(): path for path in found}.values())


def _measures(
    results: Results, tasks: Sequence[str | Path], text: str | Path | None
) -> list[Measure]:
    """Return the yardsticks with the keys of their stored scores.

    The first sweep's way of reading text holds for every run.
    """
    sweeps = results.sweeps
    of_sweeps = [measure for sweep in sweeps for measure in sweep.measures]
    parallel = any(arm.settings.get("data.parallel") for arm in results.arms)
    names = OF_TEXT if parallel else STANDARD
    standard = [m for m in sweeps[0].measures if m.source in OF_TEXT] if sweeps else []
    if not standard:
        standard = [m.to_first_revision() for m in measures_of(names, "test", tokens=MOST_TOKENS)]
    if text is not None:
        standard = measures_of(names, "test", text=text, tokens=standard[0].options["tokens"])
    added = [*of_sweeps, *measures_of(tasks, "test")]
    check_apart([measure for sweep in sweeps for measure in sweep.choose_by], added)
    return distinct([*standard, *(measure for measure in added if measure.source not in OF_TEXT)])


def _normalize_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with users' objectives named by file name. Their copies lie anywhere."""
    normalized = settings | {"objective.name": Path(settings["objective.name"]).name}
    if settings["objective.name"] == "mixture":
        parts = settings["objective.parts"]
        normalized["objective.parts"] = [part | {"name": Path(part["name"]).name} for part in parts]
    return normalized


def _of_sweep(path: Path, sweep: SweepRecord, record: ArmRecord) -> Arm:
    rate, seeds = record.rate or record.grid[0], record.seeds(sweep.settings["seeds"])
    settings = _normalize_settings(dotted(record.values)) | {"optimizer.lr": record.rate}
    arm = Arm(record.name, settings, [], record)
    # Without a rate, the seeds wait for the search, or share its fate.
    searches = [ending_of(path / record.run(each, None)) for each in record.grid]
    fates = {ending.status: ending for ending in searches if ending and all(searches)}
    for seed in seeds:
        run = Run(RunFolder(path / record.run(rate, seed)), seed)
        ending = fates.get("failed") or (None if "finished" in fates else fates.get("diverged"))
        if record.rate is not None:
            ending = ending_of(run.folder.path)
            if run.folder.tokenizer_file.exists():
                _read(run)
        if run.status != "diverged":
            run.status, run.reason = ending or Ending("unfinished" if run.curve else "waiting")
        if run.status == "finished" and not run.result:
            run.status, run.reason = "failed", "Its run folder has lost its result."
        arm.runs.append(run)
    return arm


def _add_runs(results: Results, paths: Sequence[Path]) -> None:
    arms: dict[str, Arm] = {}
    names: dict[str, list[str]] = {}
    for path, name in zip(paths, _short_names(paths), strict=True):
        stored = (folder := RunFolder(path)).read()[0]
        # An older run lacks the settings that came after it.
        defaults = {group: kind().model_dump(mode="json") for group, kind in GROUPS.items()}
        settings = _normalize_settings(dotted(defaults) | dotted(stored))
        run = Run(folder, settings["train.seed"])
        _read(run)
        key = _describe_recipe(run, settings)
        arm = arms.setdefault(key, Arm(name, settings, []))
        if twin := next((other for other in arm.runs if other.seed == run.seed), None):
            kept, dropped = sorted((twin, run), key=lambda each: each.status != "finished")
            arm.runs[arm.runs.index(twin)] = kept
            results.notes.append(
                f"{dropped.folder.path} has the settings and seed of {kept.folder.path}, so it "
                "is no new evidence and is left out."
            )
            continue
        arm.runs.append(run)
        names.setdefault(key, []).append(name)
        if len(names[key]) > 1:
            arm.name = f"{os.path.commonprefix(names[key]) or names[key][0]}*"  # noqa: RUF071
        if not folder.read()[1].imported_from:
            results.commands.append(
                shlex.join(
                    ["pretrax", "train", "--config", str(path), "--workdir", f"{path}-again"]
                )
            )
    results.arms += arms.values()


def _describe_recipe(run: Run, settings: dict[str, Any]) -> str:
    """Return what runs have in common if they are seeds of one arm."""
    ignored_keys = {*MAY_CHANGE, "train.seed", "train.init_from", "train.vectors"} - {"data.test"}
    recipe = {key: value for key, value in settings.items() if key not in ignored_keys}
    resolved = run.folder.read()[1]
    if not settings["train.seconds"]:
        # An extended run has its first warm-up, and a stored one its first count of steps.
        recipe |= {"steps": resolved.steps, "warmup_steps": resolved.warmup_steps}
    return repr((sorted(recipe.items()), run.origin, resolved.precision))


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Name each run by its path below their common directory, cut to what tells it apart."""
    whole = [path.resolve() for path in paths]
    root = os.path.commonpath([path.parent for path in whole]) if whole else ""
    relative_names = [str(path.relative_to(root)) for path in whole]
    short_names = shorten_paths(whole, min_depth=2)
    return [min(pair, key=len) for pair in zip(relative_names, short_names, strict=True)]


def _origin(folder: RunFolder) -> dict[str, Any]:
    stored, resolved = folder.read()
    if (file := resolved.tokenizer_sha256) not in _TOKENIZERS:
        _TOKENIZERS[file] = tokenizer_digest(folder.tokenizer())
    source_path = stored["train"]["init_from"] or stored["train"].get("vectors")
    initial_weights = resolved.initial_weights
    if resolved.imported_from:
        initial_weights = str(folder.path.resolve())
    elif source_path and not initial_weights:  # format 1 has only the path
        settings = TrainSettings.parse("train", stored["train"])
        initial_weights = fingerprint_initial_weights(settings) or source_path
    return {
        "tokenizer": _TOKENIZERS[file],
        "data": [resolved.text.get("data.train"), resolved.text.get("data.valid")],
        "code": fingerprint_stored_code(stored, resolved),
        "starting weights": initial_weights,
    }


def _read(run: Run) -> None:
    resolved, run.result = run.folder.read()[1], run.folder.result() or {}
    curve = [(record["tokens"], record["loss"]) for record in run.folder.logged()]
    run.curve = curve[:-1][:: 1 + len(curve) // CURVE_POINTS] + curve[-1:]
    run.origin = _origin(run.folder)
    run.steps = resolved.steps
    run.scored_step = diagnosis.select_step(run.result) if run.result else run.steps
    run.status = "finished" if run.result or resolved.imported_from else "unfinished"
    if reason := diagnosis.find_divergence(run.folder):
        run.status = "diverged"
        run.reason = reason
