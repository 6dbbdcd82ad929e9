"""One label or one number for a text or a pair of texts."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Array

from pretrax.data.examples import ExampleRows
from pretrax.data.framing import Frame
from pretrax.data.tasks.items import Item
from pretrax.data.tasks.splits import require_texts
from pretrax.objectives import tallies
from pretrax.objectives.base import Task
from pretrax.objectives.tallies import Tally
from pretrax.objectives.tasks.base import Encoding, TaskObjective, class_losses, ids_of


class Regression(TaskObjective):
    pooled = True

    @property
    def task(self) -> Task:
        return "classification"  # to Transformers, with one label

    def label_of(self, target: Any) -> float:
        return target

    def encode_items(self, items: Sequence[Item], frame: Frame) -> list[Encoding]:
        require_texts(items, 1 + self.settings.pairs)
        encodings = []
        for item, texts in zip(items, ids_of(items, frame), strict=True):
            label = 0 if item.target is None else self.label_of(item.target)
            example, truncated = self.summarized(frame, *texts, label=label)
            encodings.append(Encoding([example], truncated))
        return encodings

    def losses(self, outputs: Array, rows: ExampleRows) -> Array:
        return ((outputs[..., 0] - rows.labels) / self.settings.spread) ** 2

    def predict(self, item: Item, encoding: Encoding, outputs: list[np.ndarray]) -> dict[str, Any]:
        return {"prediction": outputs[0].item()}

    def grade(self, items: Sequence[Item], predictions: Sequence[dict[str, Any]]) -> list[Tally]:
        gold, predicted = [item.target for item in items], [p["prediction"] for p in predictions]
        return [*tallies.correlations(gold, predicted), tallies.error(gold, predicted)]


class Classification(Regression):
    @property
    def output_width(self) -> int:
        return len(self.settings.labels)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.settings.labels)}

    def label_of(self, target: Any) -> float:
        return self._indices[target]

    def losses(self, outputs: Array, rows: ExampleRows) -> Array:
        return class_losses(outputs, rows.labels)

    def predict(self, item: Item, encoding: Encoding, outputs: list[np.ndarray]) -> dict[str, Any]:
        from scipy.special import softmax  # slow to import

        shares = softmax(outputs[0][0])
        return {
            "prediction": self.settings.labels[shares.argmax()],
            "probability": shares.max().item(),
        }

    def grade(self, items: Sequence[Item], predictions: Sequence[dict[str, Any]]) -> list[Tally]:
        return tallies.classes([i.target for i in items], [p["prediction"] for p in predictions])
