"""Prints docs/settings.md from the settings' declarations."""

import typing
from collections.abc import Iterator

from pretrax.configs.sweeps.settings import SweepSettings
from pretrax.objectives.registry import BUILT_IN, settings_class
from pretrax.objectives.tasks.base import TaskSettings
from pretrax.settings import Settings
from pretrax.training.config import DEFAULT_OBJECTIVE, GROUPS

OPENING = f"""# Settings

Override any setting with `--config.GROUP.NAME=VALUE`. The defaults are those of the `modern` preset
at the size `tiny`. `objective.name` is `{DEFAULT_OBJECTIVE}` by default, and the other `objective`
settings depend on it. `make docs` writes this page from the code."""


def _table(title: str, settings: type[Settings]) -> Iterator[str]:
    yield f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|"
    for name, field in settings.model_fields.items():
        meaning = " ".join((field.description or "").split())
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += f" One of: {', '.join(typing.get_args(field.annotation))}."
        yield f"| `{name}` | `{field.default}` | {meaning} |"


def reference() -> str:
    tables = {f"`{group}`": settings for group, settings in GROUPS.items()}
    tables |= {f"`objective`, for `{name}`": settings_class(c) for name, c in BUILT_IN.items()}
    tables["`objective`, for `pretrax finetune`"] = TaskSettings
    tables["`sweep`, for `pretrax sweep`"] = SweepSettings
    filled = [table for table in tables.items() if table[1].model_fields]
    return "\n".join([OPENING, *(line for table in filled for line in _table(*table))])


if __name__ == "__main__":
    print(reference())
