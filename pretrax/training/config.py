"""A whole config, checked and frozen."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pretrax.data.settings import DataSettings
from pretrax.data.vocabulary import Vocabulary
from pretrax.errors import PretraxError, suggest
from pretrax.models import ModelSettings
from pretrax.objectives import Objective
from pretrax.objectives.baselines.vectors import ByLookups
from pretrax.objectives.mixture import MixtureSettings
from pretrax.objectives.registry import find_objective, full_name, is_users, settings_class
from pretrax.settings import Settings
from pretrax.training.limits import check_limits
from pretrax.training.settings import MeshSettings, OptimizerSettings, TrainSettings
from pretrax.user_code.importer import get_snapshot
from pretrax.user_code.snapshot import Snapshot

GROUPS: dict[str, type[Settings]] = {
    "data": DataSettings,
    "model": ModelSettings,
    "train": TrainSettings,
    "optimizer": OptimizerSettings,
    "mesh": MeshSettings,
}
DEFAULT_OBJECTIVE = "clm"


def dotted(groups: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{group}.{key}": value for group in groups for key, value in groups[group].items()}


@dataclass(frozen=True)
class Config:
    data: DataSettings
    model: ModelSettings
    objective_name: str
    objective_class: type[Objective]
    """Imported once, so that a later edit of a user's file does not affect this config."""
    objective: Settings
    train: TrainSettings
    optimizer: OptimizerSettings
    mesh: MeshSettings

    @classmethod
    def parse(cls, values: Mapping[str, Mapping[str, Any]]) -> Self:
        """From a ConfigDict or plain dicts. Refuses what no corpus could make work."""
        for group, settings in values.items():
            if group not in (*GROUPS, "objective"):
                remedy = suggest(group, (*GROUPS, "objective"))
                raise PretraxError(f"{group} is not a group of settings. {remedy}")
            if not hasattr(settings, "items"):
                raise PretraxError(f"{group} is a group of settings. Set {group}.NAME instead.")
        own = dict(values.get("objective", {}).items())
        name = str(own.pop("name", DEFAULT_OBJECTIVE))
        objective_class = find_objective(name)
        groups: dict[str, Any] = {
            group: kind.parse(group, dict(values.get(group, {}).items()))
            for group, kind in GROUPS.items()
        }
        check_limits(groups)
        config = cls(
            objective_name=full_name(name),
            objective_class=objective_class,
            objective=settings_class(objective_class).parse("objective", own, owner=name),
            **groups,
        )
        if config.optimizer.name == "adagrad" and not isinstance(config.draft, ByLookups):
            raise PretraxError(
                "optimizer.name=adagrad is for skipgram, cbow and glove. Choose another."
            )
        if config.train.vectors and config.draft.own_backbone:
            raise PretraxError("train.vectors starts a Transformer's embeddings. Leave it out.")
        if (
            any(part.reads_pairs for part in config.draft.parts.values())
            and not config.data.parallel
        ):
            return dataclasses.replace(config, data=config.data.replace(parallel=True))
        return config

    @cached_property
    def draft(self) -> Objective:
        """The objective before there is a tokenizer. It only tells what it needs."""
        return self.build_objective(Vocabulary(self.data.vocab_size))

    def list_snapshots(self) -> list[Snapshot]:
        """Return the code of each objective, or part, that is from a user's file."""
        objectives = [(self.objective_name, self.objective_class)]
        if isinstance(self.objective, MixtureSettings):
            objectives = [(part.share.name, part.kind) for part in self.objective.by_label.values()]
        return [get_snapshot(each) for name, each in objectives if is_users(name)]

    @property
    def controls(self) -> tuple[bool, bool]:
        """Whether the tokenizer needs a mask token, and sentinels."""
        parts = self.draft.parts.values()
        return any(p.needs_mask_token for p in parts), any(p.needs_sentinels for p in parts)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        groups = {group: getattr(self, group).model_dump(mode="json") for group in GROUPS}
        own = self.objective.model_dump(mode="json")
        return {"objective": {"name": self.objective_name, **own}, **groups}

    def dotted(self) -> dict[str, Any]:
        return dotted(self.to_dict())

    def with_model(self, **changes: Any) -> Self:
        return dataclasses.replace(self, model=self.model.replace(**changes))

    def build_objective(self, vocabulary: Vocabulary) -> Objective:
        length, model = self.data.length, self.model
        if model.positions == "learned":
            model = model.replace(max_positions=model.max_positions or length)
            if length > (model.max_positions or length):
                raise PretraxError(
                    f"data.length={length} is more than model.max_positions={model.max_positions}. "
                    "Raise model.max_positions, or set it to None."
                )
        objective = self.objective_class(self.objective, model, vocabulary, length)
        objective.check()
        return objective
