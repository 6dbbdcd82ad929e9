"""Extractive question answering: where in the context the answer starts and ends."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pretrax.data.examples import Example, ExampleRows
from pretrax.data.framing import Frame
from pretrax.data.tasks.items import Item
from pretrax.errors import PretraxError
from pretrax.objectives import tallies
from pretrax.objectives.base import Task
from pretrax.objectives.tallies import Tally
from pretrax.objectives.tasks.base import Encoding, TaskObjective

START, END = 1, 2
"""A token's label is the sum of these that it is."""
LONGEST_ANSWER = 64


class Spans(TaskObjective):
    """A long context is read in windows that overlap by half.

    A window without the whole answer should point at its [CLS], or a causal model's first token.
    """

    competing = True

    @property
    def task(self) -> Task:
        return "spans"

    @property
    def output_width(self) -> int:
        return 2

    def encode_items(self, items: Sequence[Item], frame: Frame) -> list[Encoding]:
        return [self._windows(item, frame) for item in items]

    def _windows(self, item: Item, frame: Frame) -> Encoding:
        asked, context = frame.encodings(item.texts)
        if not context.ids:
            raise PretraxError(f"{item.where} has a context with no token in it. Remove the row.")
        question = asked.ids[: (self.length - frame.markers(2)) // 2]
        room, offsets = self.length - frame.markers(2) - len(question), np.array(context.offsets)
        first = last = -1
        if item.target:
            start, text = item.target[0]
            first = int(offsets[:, 1].searchsorted(start, side="right"))
            last = max(first, int(offsets[:, 0].searchsorted(start + len(text))) - 1)
        stride, ids = max(1, room // 2), context.ids
        examples, notes, found = [], [], False
        for begin in range(0, max(1, len(ids) - room + stride), stride):
            size = len(window := ids[begin : begin + room])
            example, column = frame.around(question, window)
            span = (first - begin, last - begin) if begin <= first <= last < begin + size else None
            found |= span is not None
            examples.append(self._marked(example, range(column, column + size), span))
            notes.append(offsets[begin : begin + size])
        out_of_reach = bool(item.target) and not (found and last - first < LONGEST_ANSWER)
        return Encoding(examples, len(question) < len(asked.ids) or out_of_reach, notes)

    def _marked(self, example: Example, context: range, span: tuple[int, int] | None) -> Example:
        nowhere = -1 if self.settings.framing == "last" else 0
        example = example.marked([nowhere, *context])
        example.labels[context[span[0]] if span else nowhere] += START
        example.labels[context[span[1]] if span else nowhere] += END
        return example

    def losses(self, outputs: Array, rows: ExampleRows) -> Array:
        right = rows.labels.astype(jnp.int32)[..., None] & jnp.array([START, END])
        return -jnp.sum(outputs, axis=-1, where=right > 0)

    def predict(self, item: Item, encoding: Encoding, outputs: list[np.ndarray]) -> dict[str, Any]:
        candidates = []
        no_answer_scores = []
        for logs, offsets in zip(outputs, encoding.notes, strict=True):
            starts, ends = (logs[:-1] if self.settings.framing == "last" else logs[1:]).T
            no_answer_scores.append(logs[-1 if self.settings.framing == "last" else 0].sum())
            sizes = np.arange(len(ends)) - np.arange(len(starts))[:, None]
            possible = (sizes >= 0) & (sizes < LONGEST_ANSWER)
            scores = np.where(possible, starts[:, None] + ends, -np.inf)
            first, last = np.unravel_index(scores.argmax(), scores.shape)
            candidates.append((scores.max().item(), offsets[first, 0].item(), offsets[last, 1]))
        score, begin, end = max(candidates)
        no_answer_score = min(no_answer_scores)  # Every window must lack the answer.
        if self.settings.unanswerable and no_answer_score > score:
            probability = float(np.exp(no_answer_score))
            return {"prediction": "", "prediction_start": None, "probability": probability}
        answer = item.texts[1][begin:end].lstrip()
        return {
            "prediction": answer.rstrip(),
            "prediction_start": int(end) - len(answer),
            "probability": float(np.exp(score)),
        }

    def grade(self, items: Sequence[Item], predictions: Sequence[dict[str, Any]]) -> list[Tally]:
        answers = [[text for _, text in item.target] for item in items]
        return tallies.answers(answers, [p["prediction"] for p in predictions])
