"""An axis is a list of arms, and an arm a dict of dotted settings. Lists add up with +.

An arm may also have a "name", and a "base" that takes the place of the sweep's.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from pretrax.configs.base import group
from pretrax.configs.sweeps.settings import SweepSettings
from pretrax.errors import PretraxError

Arms = list[dict[str, Any]]


def study(base: Any, arms: Arms, shared: Mapping[str, Any] = {}) -> ConfigDict:
    """`base` is what `--config` takes, or a config. `shared` settings reach every arm."""
    sweep = group(dict(SweepSettings()))
    return group({"base": base, "arms": arms, "shared": dict(shared), "sweep": sweep})


def axis(setting: str, values: Iterable[Any]) -> Arms:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise PretraxError(f"The axis {setting} needs a list of values, not {values!r}.")
    return [{setting: value} for value in values]


def product(*axes: Arms) -> Arms:
    return [_merged(parts) for parts in itertools.product(*axes)]


def zipped(*axes: Arms) -> Arms:
    if len(lengths := {len(each) for each in axes}) > 1:
        raise PretraxError(f"Zipped axes need one length, but have {sorted(lengths)} values.")
    return [_merged(parts) for parts in zip(*axes, strict=True)]


def _merged(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    arm: dict[str, Any] = {}
    for key, value in (item for part in parts for item in part.items()):
        if key in arm and key != "name":
            raise PretraxError(f"Two axes both set {key}. Keep one, or join them with +.")
        arm[key] = f"{arm[key]}, {value}" if key in arm else value
    return arm
