"""From `objective.name` to a class."""

import inspect
import typing
from pathlib import Path

from pretrax.errors import PretraxError, suggest
from pretrax.objectives.base import Objective
from pretrax.objectives.baselines import BASELINES
from pretrax.objectives.clm import CausalLM
from pretrax.objectives.diffusion import MaskedDiffusion
from pretrax.objectives.memory_lm import MemoryLM
from pretrax.objectives.mixture import Mixture
from pretrax.objectives.mlm import MaskedLM
from pretrax.objectives.plm import PermutationLM
from pretrax.objectives.prefix_lm import PrefixLM
from pretrax.objectives.rtd import ReplacedTokenDetection
from pretrax.objectives.seq2seq import SequenceToSequence
from pretrax.objectives.span_corruption import SpanCorruption
from pretrax.objectives.tasks import TASKS
from pretrax.settings import Settings
from pretrax.user_code.importer import import_file

BUILT_IN: dict[str, type[Objective]] = {
    "clm": CausalLM,
    "mlm": MaskedLM,
    "plm": PermutationLM,
    "rtd": ReplacedTokenDetection,
    "memory_lm": MemoryLM,
    "prefix_lm": PrefixLM,
    "span_corruption": SpanCorruption,
    "seq2seq": SequenceToSequence,
    "diffusion": MaskedDiffusion,
    "mixture": Mixture,
    **BASELINES,
}


def is_users(name: str) -> bool:
    return name not in BUILT_IN and name not in TASKS


def full_name(name: str) -> str:
    """As a run stores it, to be opened from any folder."""
    return str(Path(name).expanduser().resolve()) if is_users(name) else name


def find_objective(name: str) -> type[Objective]:
    """`name` is a built-in objective, or the path of a Python file that defines one."""
    if not is_users(name):
        return (BUILT_IN | TASKS)[name]
    if not name.endswith(".py"):
        raise PretraxError(
            f"objective.name={name} is neither an objective nor a .py file. "
            f"{suggest(name, BUILT_IN)}"
        )
    module = import_file(name)
    defined = [
        value
        for _, value in inspect.getmembers(module, inspect.isclass)
        if issubclass(value, Objective) and value.__module__ == module.__name__
    ]
    complete = [value for value in defined if not inspect.isabstract(value)]
    if len(complete) != 1:
        raise PretraxError(
            f"{name} must define one subclass of Objective with layout, prepare and loss, "
            f"but defines {len(complete)}."
        )
    return complete[0]


def settings_class(objective: type[Objective]) -> type[Settings]:
    return typing.get_type_hints(objective)["settings"]
