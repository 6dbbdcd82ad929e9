"""Multiple choice: a score for the question with each choice, and a softmax over the choices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from pretrax.data.examples import Example, ExampleRows
from pretrax.data.framing import Frame
from pretrax.data.tasks.items import Item
from pretrax.objectives import tallies
from pretrax.objectives.base import Task
from pretrax.objectives.tallies import Tally
from pretrax.objectives.tasks.base import Encoding, TaskObjective, ids_of


class MultipleChoice(TaskObjective):
    pooled = competing = True

    @property
    def task(self) -> Task:
        return "choice"

    def encode_items(self, items: Sequence[Item], frame: Frame) -> list[Encoding]:
        encodings = []
        for item, (question, *choices) in zip(items, ids_of(items, frame), strict=True):
            pairs = [
                self.summarized(frame, question, choice, label=index == item.target)
                for index, choice in enumerate(choices)
            ]
            examples, truncated = zip(*pairs, strict=True)
            encodings.append(Encoding([Example.joined(examples)], any(truncated)))
        return encodings

    def losses(self, outputs: Array, rows: ExampleRows) -> Array:
        return -outputs[..., 0]

    def predict(self, item: Item, encoding: Encoding, outputs: list[np.ndarray]) -> dict[str, Any]:
        logs = outputs[0][:, 0]
        return {"prediction": item.texts[1 + logs.argmax()], "probabilities": np.exp(logs).tolist()}

    def grade(self, items: Sequence[Item], predictions: Sequence[dict[str, Any]]) -> list[Tally]:
        scores = [np.log(np.maximum(p["probabilities"], 1e-30)) for p in predictions]
        return [tallies.preferences("accuracy", scores, [item.target for item in items])]
