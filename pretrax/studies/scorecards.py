"""A run's scores on a set of yardsticks. Each is computed once, and kept in the run folder."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pretrax.errors import PretraxError
from pretrax.evaluation.pretrained import Pretrained
from pretrax.evaluation.scores import Score
from pretrax.evaluation.word_counts import WordCounts
from pretrax.evaluation.yardsticks import STANDARD, Evaluation, Yardstick
from pretrax.files import write_json
from pretrax.studies.measures import REVISION, Measure
from pretrax.training.blueprint import Weights
from pretrax.training.run_folder import RunFolder

UNTRAINED, TFIDF = -1, -2
"""The steps under which the floor and the baseline are kept."""
Card = dict[str, Any]
"""A score as `pretrax evaluate` gives it, with its bootstrap samples."""


@dataclass
class Scorecard:
    folder: RunFolder
    measures: Sequence[Measure]
    unsaved_cards: dict[Path, Card] = field(default_factory=dict)
    _model: Pretrained | None = None
    _yardsticks: dict[str, tuple[Yardstick, str]] = field(default_factory=dict)

    def _file(self, measure: Measure, step: int) -> Path:
        return self.folder.scores / f"{measure.key}_{step}.json"

    def cards(self, measure: Measure) -> dict[int, Card]:
        """By step."""
        stored = {
            f: json.loads(f.read_bytes()) for f in self.folder.scores.glob(f"{measure.key}_*")
        }
        unsaved = {
            f: card for f, card in self.unsaved_cards.items() if f.name.startswith(measure.key)
        }
        return dict(sorted((card["step"], card) for card in (stored | unsaved).values()))

    def read_card(self, measure: Measure, step: int) -> Card | None:
        file = self._file(measure, step)
        return json.loads(file.read_bytes()) if file.exists() else None

    def missing(self, step: int) -> list[Measure]:
        return [measure for measure in self.measures if not self._file(measure, step).exists()]

    def look(self, step: int, weights: Weights) -> None:
        """Score the `weights` of a run in progress on its training mesh, without copying them."""
        self._model = self._model or Pretrained(self.folder.path, given=({}, step))
        self._score(self._model.with_weights(weights, step), step)

    def conclude(self, step: int, floor: bool) -> None:
        """Scores a finished run at `step` and, for the `floor`, it untrained, and TF-IDF.

        `step` is its last, or that of its best validation.
        """
        if self.missing(step) or (floor and self.missing(UNTRAINED)):
            self._model = model = self._load(step)
            self._score(model, step)
            if floor and self.missing(UNTRAINED):
                self._score(model.untrained(), UNTRAINED)
        if floor and self.missing(TFIDF):
            # It needs no weights. If the text is gone, the run keeps the scores that it has.
            with contextlib.suppress(PretraxError):
                self._score(self._model or Pretrained(self.folder.path, given=({}, step)), TFIDF)

    def _load(self, step: int) -> Pretrained:
        is_best = step != self.folder.read()[1].steps
        if self._model:
            model = self._model.with_weights(*self._model.stored.weights(is_best, self._model.mesh))
        else:
            model = Pretrained(self.folder.path, is_best)
        if model.step != step:
            raise PretraxError(
                f"{self.folder.path} has no readable checkpoint of step {step}. Restore it from "
                "a copy, or train again in a new run directory."
            )
        return model

    def _score(self, model: Pretrained, step: int) -> None:
        for measure in self.missing(step):
            if measure.key not in self._yardsticks:
                if measure.renewed() != measure:
                    raise PretraxError(
                        f"{measure.source} has changed since the first scores on it. "
                        "Repeat the command that made them."
                    )
                evaluation = Evaluation(self._model or model, **measure.options)
                text = (
                    evaluation.held_out.store[0].fingerprint if measure.source in STANDARD else ""
                )
                self._yardsticks[measure.key] = evaluation.yardstick(measure.source), text
            (scores_of, split, of_features), text = self._yardsticks[measure.key]
            if step != TFIDF:
                scores = scores_of(model)
            elif of_features:
                scores = of_features(WordCounts(model.frame, model.objective.reach))
            else:
                scores = [Score.inapplicable("", "It reads more than the vectors of texts.")]
            score, file = _headline(scores), self._file(measure, step)
            card = score.plain() | {"step": step, "split": split, "text": text}
            card |= {"revision": REVISION} | _samples(score)
            self.unsaved_cards[file] = card
            with contextlib.suppress(OSError):  # a read-only run can still be compared
                write_json(file, card, indent=None)


def _headline(scores: Sequence[Score]) -> Score:
    """The first, but bits per byte rather than a perplexity."""
    return next((score for score in scores if score.metric.endswith("bits_per_byte")), scores[0])


def _samples(score: Score) -> dict[str, Any]:
    if score.tally is None:
        return {"items": 0, "samples": []}
    samples = [float(f"{sample:.7g}") for sample in score.tally.resampled]
    return {"items": len(score.tally.items), "samples": samples}
