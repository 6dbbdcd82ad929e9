"""From a preset's name or a file, and overrides, to a ConfigDict."""

import importlib
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pretrax.configs.base import defaults, group
from pretrax.errors import PretraxError, suggest
from pretrax.objectives.tasks import TASKS
from pretrax.training.run_folder import RunFolder
from pretrax.training.settings import BUDGETS
from pretrax.training.stored_code import locate_code
from pretrax.user_code.importer import faults_of, import_file
from pretrax.user_code.trust import allow_stored_code

TRANSFORMERS = (
    "modern",
    "speedrun",
    "gpt1",
    "gpt2",
    "gpt3",
    "bert",
    "roberta",
    "albert",
    "xlnet",
    "electra",
    "transformer_xl",
    "llama",
    "modernbert",
    "transformer",
    "t5",
    "switch",
)
BASELINES = ("counts", "skipgram", "cbow", "glove", "elmo")
PRESETS = (*TRANSFORMERS, *BASELINES)
SWEEPS = ("objectives", "masking", "scaling", "history", "published")


def get_config(
    name: str | Path = "modern",
    overrides: Mapping[str, Any] | None = None,
    *,
    trust_code: bool = False,
) -> ConfigDict:
    """`name` is a preset or a .py file, with an optional `:size`; or a run folder.

    Overrides have dotted keys, such as "model.width". `trust_code` allows a run's own code.
    """
    with allow_stored_code(trust_code):
        return config_from(_load(str(name)), overrides or {}, name)


def config_from(
    groups: Any, overrides: Mapping[str, Any], name: object = "the config"
) -> ConfigDict:
    config = defaults()
    for section, values in groups.items():
        _check_group(section, config)
        if not hasattr(values, "items"):
            raise PretraxError(f"In {name}, {section} must be a group of settings.")
        for key, value in values.items():
            config[section][key] = value
    _override(config, overrides)
    return config


def _load(name: str) -> Any:
    if name not in PRESETS and RunFolder(name).config_file.exists():
        return _of_run(RunFolder(name))
    return from_module(name, "pretrax.configs", PRESETS)


def from_module(name: str, package: str, presets: Sequence[str]) -> Any:
    """What `get_config` returns in a .py file or in one of a package's presets."""
    source, colon, size = name.rpartition(":")
    if not colon or name.endswith(".py"):
        source, size = name, ""
    if source.endswith(".py"):
        module = import_file(source, include_data=False)
    elif (preset := source.lower().replace("-", "_")) in presets:
        module, size = importlib.import_module(f"{package}.{preset}"), size.lower()
    elif preset in SWEEPS:
        raise PretraxError(f"{source} is a sweep. Give it to pretrax sweep.")
    elif preset in PRESETS:
        raise PretraxError(f"{source} is a preset, for pretrax train. {suggest(source, presets)}")
    else:
        raise PretraxError(
            f"{source} is neither a preset nor a .py file. {suggest(source, presets)}"
        )
    if not hasattr(module, "get_config"):
        raise PretraxError(f"{source} has no get_config function. Copy a preset to start from.")
    if size and not inspect.signature(module.get_config).parameters:
        raise PretraxError(f"get_config in {source} takes no size. Leave out :{size}.")
    with faults_of(module):
        config = module.get_config(size) if size else module.get_config()
    if not hasattr(config, "items"):
        raise PretraxError(f"get_config in {source} must return its config.")
    return config


def _of_run(folder: RunFolder) -> dict[str, dict[str, Any]]:
    """A trained run's settings repeat it. An imported model's go on from its weights."""
    stored, resolved = folder.read()
    if stored["objective"]["name"] in TASKS:
        raise PretraxError(f"{folder.path} is fine-tuned. Give it to pretrax finetune instead.")
    stored = locate_code(folder, stored, resolved)
    if resolved.imported_from:
        stored["train"]["init_from"] = str(folder.path)
    return stored


def _check_group(name: str, config: ConfigDict) -> None:
    if name not in config:
        raise PretraxError(f"{name} is not a group of settings. {suggest(name, config)}")


def _override(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    if overrides.get("objective.name", config.objective.name) != config.objective.name:
        config.objective = group({})  # the preset's settings were those of its own objective
    budgets = [f"train.{name}" for name in BUDGETS if overrides.get(f"train.{name}") is not None]
    if len(budgets) > 1:
        raise PretraxError(f"{' and '.join(budgets)} each set the budget. Keep one of them.")
    if budgets:
        config.train.update(dict.fromkeys(BUDGETS[1:]))
    if overrides.get("train.init_from"):
        config.train.vectors = None  # those weights have their embeddings
    for dotted, value in overrides.items():
        section, _, key = dotted.partition(".")
        if not key or "." in key:
            known = [f"{name}.{key}" for name in config for key in config[name]]
            raise PretraxError(f"{dotted} is not a setting. {suggest(dotted, known)}")
        _check_group(section, config)
        config[section][key] = value
