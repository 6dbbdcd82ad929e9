"""Whether a command goes on with the run in its folder, or would silently change it."""

from pathlib import Path
from typing import Any

from pretrax.data.digests import content_digest
from pretrax.data.settings import TRAINED_KINDS
from pretrax.data.tokenizer import tokenizer_digest
from pretrax.errors import PretraxError
from pretrax.files import as_written
from pretrax.models.settings import HOW_COMPUTED
from pretrax.objectives.tasks import TASKS
from pretrax.training.checkpoints import Checkpoints
from pretrax.training.config import Config, dotted
from pretrax.training.material import Material
from pretrax.training.run_folder import Resolved, RunFolder
from pretrax.training.settings import BUDGETS, TrainSettings
from pretrax.training.stored_code import (
    check_setting_files,
    fingerprint_code,
    fingerprint_setting_files,
    list_code_paths,
    replace_code_paths,
)
from pretrax.training.stored_paths import (
    Groups,
    is_file_name,
    make_absolute,
    map_objective_settings,
)

BUDGET = {f"train.{name}" for name in BUDGETS}
MAY_CHANGE = {
    # These change when things are written, or only the rounding.
    "train.log_every",
    "train.valid_every",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.keep_checkpoints",
    "train.microbatches",
    "train.deterministic",
    "train.profile_steps",
    *(f"model.{name}" for name in HOW_COMPUTED),
    "mesh.data",
    "mesh.fsdp",
    "mesh.tensor",
    # Files may move. What they hold is compared instead.
    "data.train",
    "data.valid",
    "data.test",
    "data.format",
    "data.header",
    "data.include_split_files",
}
MUONS = {"optimizer.momentum", "optimizer.muon_scale"}
REMEDY = "To start from its weights instead, name a new folder and set train.init_from."


def fingerprint_initial_weights(train: TrainSettings) -> str | None:
    """Return the fingerprint of `train.init_from` or `train.vectors`, if that exists."""
    if train.init_from:
        return Checkpoints(RunFolder(train.init_from).checkpoints).fingerprint_weights()
    if train.vectors and (path := Path(train.vectors).expanduser()).is_file():
        return content_digest([path])
    return None


def check_initial_weights(folder: RunFolder, config: Config) -> None:
    """Refuse to present `folder` as the result of `config` if its source has other weights now."""
    expected = folder.read()[1].initial_weights
    if expected and fingerprint_initial_weights(config.train) not in (None, expected):
        raise PretraxError(
            f"{folder.path} started from other weights than "
            f"{config.train.init_from or config.train.vectors} holds now. Name a new directory."
        )


def check_code(folder: RunFolder, config: Config) -> None:
    """Refuse a user's objective that is not the one in `folder`. No stored path executes."""
    stored, resolved = folder.read()
    with as_written(folder.config_file):
        stored_paths = list_code_paths(stored)
    if not stored_paths:
        return
    paths = list_code_paths(config.to_dict())
    fingerprint = fingerprint_code(config.list_snapshots(), dependencies=bool(resolved.code))
    if len(paths) != len(stored_paths) or fingerprint != resolved.objective_sha256:
        given = " or ".join(paths or [config.objective_name])
        remedy = f"To resume with its copy of that code, give --config {folder.path}."
        if not (resolved.code and resolved.is_code_relocatable):
            remedy = "Restore that code to resume."
        raise PretraxError(
            f"{given}, with the files that it uses, is not the code that {folder.path} was "
            f"trained with. {remedy} {REMEDY}"
        )
    check_setting_files(folder, config.to_dict(), resolved)


def _list_moved_settings(stored: Config, config: Config, resolved: Resolved) -> set[str]:
    """Return the settings that may name the same tokenizer or weights by another path."""
    moved = set()
    if {stored.data.tokenizer, config.data.tokenizer}.isdisjoint(TRAINED_KINDS):
        moved.add("data.tokenizer")  # compared by content when it is loaded
    for name in ("init_from", "vectors"):
        old_path = getattr(stored.train, name)
        new_path = getattr(config.train, name)
        if not (old_path and new_path) or old_path == new_path:
            continue
        if fingerprint := fingerprint_initial_weights(config.train):
            is_same_path = make_absolute(old_path) == make_absolute(new_path)
            is_same_source = is_same_path or fingerprint == resolved.initial_weights
        else:  # the source is gone, and a run that has a checkpoint does not read it
            is_same_source = Path(old_path).name == Path(new_path).name
        if is_same_source:
            moved.add(f"train.{name}")
    return moved


def _replace_setting_files(groups: Groups, known_hashes: dict[str, str]) -> Groups:
    """Return `groups` with each file that a user's objective names replaced by its hash."""
    hashes = fingerprint_setting_files(groups) | known_hashes

    def replace_file(value: str) -> str:
        return hashes.get(make_absolute(value) if is_file_name(value) else value, value)

    return map_objective_settings(groups, replace_file)


def check_settings(folder: RunFolder, config: Config, extend: bool) -> bool:
    """Refuses any change that would alter the result. Returns whether the budget changed."""
    stored, resolved = folder.read()
    if resolved.imported_from:
        raise PretraxError(
            f"{folder.path} holds an imported model. To pretrain it further, name a new folder "
            f"and give --config {folder.path}."
        )
    check_code(folder, config)
    if list_code_paths(stored):  # the files may have moved, and parsing executes them
        stored = replace_code_paths(stored, list_code_paths(config.to_dict()))
    # Parsed again, so that a setting added since the run began has its default.
    stored_config = Config.parse(stored)
    old = dotted(_replace_setting_files(stored_config.to_dict(), resolved.setting_files))
    new = dotted(_replace_setting_files(config.to_dict(), {}))
    free = MAY_CHANGE if config.optimizer.name == "muon" else MAY_CHANGE | MUONS
    free = free | _list_moved_settings(stored_config, config, resolved)
    changed = [key for key in old if key in new and old[key] != new[key] and key not in free]
    if refused := [key for key in changed if not (extend and key in BUDGET)]:
        differences = "; ".join(f"{key} was {old[key]} and is now {new[key]}" for key in refused)
        remedy = f"To go on with its own settings, give --config {folder.path}. {REMEDY}"
        remedy = "To train it for longer, add --extend." if BUDGET.issuperset(refused) else remedy
        remedy = "Name a new folder." if config.objective_name in TASKS else remedy
        raise PretraxError(
            f"{folder.path} holds a run with other settings: {differences}. {remedy}"
        )
    return bool(changed)


def check_text(folder: RunFolder, resolved: Resolved, fingerprints: dict[str, Any]) -> None:
    hint = ""
    if "include_split_files" not in folder.read()[0]["data"]:
        hint = (
            "If it trained on the validation or test files of a directory, as 0.5.1 did, set "
            "data.include_split_files=True. "
        )
    for setting, fingerprint in fingerprints.items():
        is_corpus = isinstance(resolved.text.get("data.train"), list)
        if is_corpus and setting == "data.test" and setting not in resolved.text:
            continue  # format 1 stores none, and test text can be added later
        if resolved.text.get(setting) != fingerprint:
            raise PretraxError(
                f"{setting} is not the text that {folder.path} was trained with. "
                f"Restore that text to resume. {hint}{REMEDY}"
            )


def fingerprint_inputs(config: Config, material: Material) -> dict[str, Any]:
    """Return a fingerprint of each input of a run, by the setting that names it."""
    setting_files = fingerprint_setting_files(config.to_dict())
    return material.fingerprints() | {
        "data.tokenizer": tokenizer_digest(material.tokenizer),
        "train.vectors" if config.train.vectors else "train.init_from": (
            fingerprint_initial_weights(config.train)
        ),
        "objective": [fingerprint_code(config.list_snapshots()), sorted(setting_files.values())],
    }
