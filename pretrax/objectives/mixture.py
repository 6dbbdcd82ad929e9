"""Several objectives on one backbone, mixed step by step or in phases."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NoReturn, Self

import jax
from flax import nnx
from pydantic import BeforeValidator, Field, model_validator

from pretrax.errors import PretraxError, about, suggest
from pretrax.objectives.base import Objective
from pretrax.objectives.tasks import TASKS
from pretrax.objectives.turns import Phase, Turns
from pretrax.settings import BelowOne, PositiveShare, Settings


class Share(Settings):
    """The keys of a part that are not its objective's own settings."""

    name: str
    weight: Annotated[int, Field(ge=1, le=10_000)] = 1
    after: BelowOne = 0.0
    until: PositiveShare = 1.0


class Part(NamedTuple):
    share: Share
    kind: type[Objective]
    settings: Settings


def _split(part: Mapping[str, Any]) -> Part:
    from pretrax.objectives import registry  # which lists this module too

    shared = {key: value for key, value in part.items() if key in Share.model_fields}
    if shared.get("name") in (None, "mixture", *TASKS):
        raise PretraxError("Each of objective.parts needs the name of a pretraining objective.")
    share = Share.parse("objective.parts", shared)
    kind = registry.find_objective(share.name)
    own = {key: value for key, value in part.items() if key not in shared}
    settings = registry.settings_class(kind).parse("objective.parts", own, share.name)
    return Part(share.replace(name=registry.full_name(share.name)), kind, settings)


def _spelt_out(parts: Any) -> tuple[dict[str, Any], ...]:
    """With every setting, so that a stored run does not follow a default that changes."""
    if hasattr(parts, "items"):
        parts = [{"name": name, "weight": weight} for name, weight in parts.items()]
    if not (
        isinstance(parts, list | tuple)
        and len(parts) > 1
        and all(hasattr(p, "items") for p in parts)
    ):
        raise ValueError("it needs two or more parts, as in {'mlm': 15, 'clm': 1}")
    return tuple(dict(share) | own.model_dump(mode="json") for share, _, own in map(_split, parts))


class MixtureSettings(Settings):
    parts: Annotated[tuple[dict[str, Any], ...], BeforeValidator(_spelt_out)] = Field(
        default=({"name": "mlm", "weight": 15}, {"name": "clm"}), validate_default=True
    )
    """Each has an objective's `name` and settings; its `weight`, a whole number of steps in each
    cycle; and the shares of the run `after` and `until` which it takes part."""
    use_as: str | None = None
    """The part that gives `valid_loss`, and is scored and exported. None: the last, heaviest."""

    @cached_property
    def by_label(self) -> dict[str, Part]:
        """Parts that share a name are numbered, as mlm_1 and mlm_2."""
        names, seen, labelled = [Path(part["name"]).stem for part in self.parts], Counter[str](), {}
        for name, part in zip(names, self.parts, strict=True):
            seen[name] += 1
            labelled[f"{name}_{seen[name]}" if names.count(name) > 1 else name] = _split(part)
        return labelled

    @cached_property
    def turns(self) -> Turns:
        shares = [part.share for part in self.by_label.values()]
        edges = sorted({0.0, 1.0, *(edge for s in shares for edge in (s.after, s.until))})
        return Turns(
            tuple(
                Phase(end, tuple(s.weight * (s.after <= start < s.until) for s in shares))
                for start, end in pairwise(edges)
            )
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        for label, (share, *_) in self.by_label.items():
            if share.after >= share.until:
                raise PretraxError(
                    f"The part {label} would never train. Make its `after` less than its `until`."
                )
        if idle := [phase for phase in self.turns.phases if not any(phase.weights)]:
            raise PretraxError(
                f"No part trains just before {idle[0].end:.0%} of the run. "
                "Change an `after` or an `until` in objective.parts."
            )
        if self.use_as not in (None, *self.by_label):
            raise PretraxError(
                f"objective.use_as names no part. {suggest(str(self.use_as), self.by_label)}"
            )
        return self


class Mixture(Objective):
    """Each step trains one part. Parts share the backbone, and the heads that share a name."""

    settings: MixtureSettings

    @cached_property
    def parts(self) -> dict[str, Objective]:
        return {
            label: kind(own, self.model, self.vocabulary, self.length)
            for label, (_, kind, own) in self.settings.by_label.items()
        }

    @property
    def turns(self) -> Turns:
        return self.settings.turns

    @property
    def main(self) -> Objective:
        weights = dict(zip(self.parts, self.turns.phases[-1].weights, strict=True))
        return self.parts[self.settings.use_as or max(weights, key=weights.__getitem__)]

    def check(self) -> None:
        for label, part in self.parts.items():
            with about(f"In the part {label}"):
                if part.own_backbone:
                    raise PretraxError(
                        "It does not train the Transformer. Give it a run of its own."
                    )
                part.check()

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        def shapes(head: Any) -> list[tuple[int, ...]]:
            return [leaf.shape for leaf in jax.tree.leaves(head)]

        heads: dict[str, Any] = {}
        for name, head in (
            item for part in self.parts.values() for item in part.heads(rngs).items()
        ):
            if shapes(heads.setdefault(name, head)) != shapes(head):
                raise PretraxError(
                    f"Two parts have different heads called {name}. Give them the same sizes."
                )
        return heads

    def initial_carry(self, rows: int, training: bool) -> dict[str, Any]:
        return {label: part.initial_carry(rows, training) for label, part in self.parts.items()}

    def _of_parts_only(self, *arguments: Any, **named: Any) -> NoReturn:
        raise TypeError("A mixture has no rows or loss of its own. Use one of its parts.")

    layout = prepare = loss = _of_parts_only
