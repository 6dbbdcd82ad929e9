"""Makes the paths that a run directory stores independent of the working directory."""

import copy
import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pretrax.data.settings import TRAINED_KINDS
from pretrax.objectives.registry import is_users

type Groups = dict[str, dict[str, Any]]

PATH_SETTINGS = (
    *("data.train", "data.valid", "data.test", "data.tokenizer"),
    *("train.init_from", "train.vectors"),
)


def make_paths_absolute(groups: Groups) -> Groups:
    """Return a copy of `groups` in which each name that matches a file is absolute."""
    groups = map_objective_settings(groups, lambda x: make_absolute(x) if is_file_name(x) else x)
    return _map_paths(groups, make_absolute)


def is_file_name(value: str) -> bool:
    """Return whether a setting's `value` names a file. A bare word such as "mean" never does."""
    return ("." in value or "/" in value) and Path(value).expanduser().is_file()


def make_absolute(name: str) -> str:
    """Return the absolute form of a path or a glob. Any other name is unchanged."""
    path = Path(name).expanduser()
    if path.exists():
        return str(path.absolute())
    pattern = str(Path(glob.escape(str(Path.cwd())), path))
    return pattern if _has_match(pattern) else name


def relocate_paths(groups: Groups, old_directory: str, new_directory: Path) -> Groups:
    """Return a copy of `groups` that finds the inputs that have moved together with their run.

    The run directory was `old_directory`. Fingerprints decide whether a file is the original.
    """

    def relocate(name: str) -> str:
        if not Path(name).is_absolute() or _has_match(name):
            return name
        for quote in (str, glob.escape):  # the directories of a glob are escaped
            relative_path = os.path.relpath(name, quote(old_directory))
            candidate = os.path.normpath(Path(quote(str(new_directory)), relative_path))
            if _has_match(candidate):
                return candidate
        return name

    return _map_paths(map_objective_settings(groups, relocate), relocate)


def _has_match(name: str) -> bool:
    return Path(name).exists() or any(glob.iglob(name, recursive=True))  # noqa: PTH207


def list_user_entries(groups: Groups) -> list[dict[str, Any]]:
    """Return the dicts in `groups` whose "name" is a user's file, in the order of the parts."""
    objective = groups["objective"]
    entries = objective["parts"] if objective["name"] == "mixture" else [objective]
    return [entry for entry in entries if is_users(entry["name"])]


def map_objective_settings(groups: Groups, convert: Callable[[str], str]) -> Groups:
    """Return a copy of `groups` with each string in a user's objective's settings converted."""
    groups = copy.deepcopy(groups)
    for entry in list_user_entries(groups):
        entry |= {key: _map_strings(entry[key], convert) for key in entry if key != "name"}
    return groups


def _map_paths(groups: Groups, convert: Callable[[str], str]) -> Groups:
    groups = copy.deepcopy(groups)
    for setting in PATH_SETTINGS:
        group, key = setting.split(".")
        value = groups[group].get(key)
        if value is not None and not (key == "tokenizer" and value in TRAINED_KINDS):
            groups[group][key] = _map_strings(value, convert)
    return groups


def _map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    if isinstance(value, list | tuple):
        return [_map_strings(item, convert) for item in value]
    if isinstance(value, dict):
        return {key: _map_strings(item, convert) for key, item in value.items()}
    return convert(value) if isinstance(value, str) else value
