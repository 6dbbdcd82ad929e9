"""The sweep folder: its record of the arms, and where each of their runs lies."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pretrax.files import as_written, is_empty, local_path, read_versioned, write_json
from pretrax.studies.measures import Measure

FORMAT = 2


@dataclass
class ArmRecord:
    name: str
    folder: str
    values: dict[str, dict[str, Any]]
    grid: list[float]
    """The rates that the search tries, or the only one."""
    search: list[float | None] = field(default_factory=list)
    """Each rate's development score, or None where its run failed or diverged."""
    rate: float | None = None
    """None until the search has chosen."""
    charges_executed_flops: bool = False
    """False if an earlier count of FLOPs turned its budget into steps."""

    def run(self, rate: float, seed: int | None) -> str:
        """A run's place in the sweep folder. The search's runs have no seed of their own."""
        return f"runs/{self.folder}/lr{rate!r}-{'search' if seed is None else f'seed{seed}'}"

    def seeds(self, count: int) -> range:
        return range(self.values["train"]["seed"], self.values["train"]["seed"] + count)


@dataclass
class SweepRecord:
    command: str
    settings: dict[str, Any]
    measures: list[Measure]
    choose_by: list[Measure]
    arms: list[ArmRecord]
    removes_copies: bool = False
    """Whether copies of held-out text leave the training text. A sweep of format 1 keeps them."""


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = local_path(path).resolve()
        self.record_file = self.path / "sweep.json"
        self.logs = self.path / "logs"

    def read(self) -> SweepRecord | None:
        """None if the folder is missing or empty."""
        if is_empty(self.path):
            return None
        remedy = "Name a sweep's folder, or a new or empty one."
        stored = read_versioned(self.record_file, "pretrax_sweep_format", FORMAT, "sweep", remedy)
        with as_written(self.record_file):
            lists = {key: [Measure(*m) for m in stored[key]] for key in ("measures", "choose_by")}
            stored |= lists | {"arms": [ArmRecord(**arm) for arm in stored["arms"]]}
            return SweepRecord(**stored)

    def write(self, record: SweepRecord) -> None:
        write_json(self.record_file, {"pretrax_sweep_format": FORMAT, **asdict(record)})
