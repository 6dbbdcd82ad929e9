"""The runs of a comparison, and the arms that they form."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pretrax.objectives.registry import BUILT_IN
from pretrax.studies.scorecards import Card
from pretrax.studies.sweep_folder import ArmRecord
from pretrax.training.run_folder import RunFolder


@dataclass
class Run:
    folder: RunFolder
    seed: int
    status: str = "waiting"
    """Or "unfinished", "finished", "diverged", "failed" or "excluded"."""
    reason: str = ""
    steps: int = 0
    scored_step: int = 0
    """The step whose scores stand for the run: the last, or the best of an overfitted run."""
    origin: dict[str, Any] = field(default_factory=dict)
    """Fingerprints of its inputs, by the name that a note gives each."""
    result: dict[str, Any] = field(default_factory=dict)
    curve: list[tuple[float, float]] = field(default_factory=list)
    """Tokens and training loss."""
    cards: dict[str, dict[int, Card]] = field(default_factory=dict)
    """By the yardstick's name and the step."""
    unsaved_cards: dict[Path, Card] = field(default_factory=dict)
    """Those computed by this comparison, which a read-only run directory cannot store."""

    def get_card(self, yardstick_name: str) -> Card:
        return self.cards[yardstick_name][self.scored_step]

    def list_scored_texts(self) -> list[str]:
        """Return the fingerprint of the text that each yardstick read."""
        return [self.get_card(name)["text"] for name in self.cards]


@dataclass
class Arm:
    """Runs that differ only in their seed."""

    name: str
    settings: dict[str, Any]
    runs: list[Run]
    record: ArmRecord | None = None

    @property
    def is_baseline(self) -> bool:
        """If so, it stands beside the arms of any budget."""
        kind = BUILT_IN.get(self.settings["objective.name"])
        return kind is not None and kind.budget_apart

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def origin(self) -> dict[str, Any]:
        """Return that of the first finished run, or else of the first that has begun."""
        return next((run.origin for run in (*self.finished, *self.runs) if run.origin), {})
