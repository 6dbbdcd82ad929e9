"""A tag for each word, as in part-of-speech tagging and entity recognition."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
from jaxtyping import Array

from pretrax.data.boundaries import has_unspaced_script
from pretrax.data.examples import ExampleRows
from pretrax.data.framing import Frame
from pretrax.data.tasks.items import Item
from pretrax.objectives import tallies
from pretrax.objectives.base import Objective, Task
from pretrax.objectives.tallies import Tally
from pretrax.objectives.tasks.base import Encoding, TaskObjective, class_losses

NO_TAG = -1
"""The label of a word whose tag is None: it has an output, and no loss."""


def _encode_sentences(sentences: Sequence[Sequence[str]], frame: Frame) -> list[list[list[int]]]:
    """Return the ids of each word of each sentence, as in a text that joins them with spaces."""

    def follows_space(index: int, word: str) -> bool:
        return index > 0 and not has_unspaced_script(word)

    keys = [[(word, follows_space(i, word)) for i, word in enumerate(each)] for each in sentences]
    distinct_keys = set(chain.from_iterable(keys))
    ids = {}
    for spaced, encode in ((False, frame.ids), (True, frame.encode_spaced_words)):
        words = [word for word, has_space in distinct_keys if has_space == spaced]
        for word, word_ids in zip(words, encode(words), strict=True):
            ids[word, spaced] = word_ids
    return [[ids[key] for key in sentence] for sentence in keys]


def encode_words(
    items: Sequence[Item],
    frame: Frame,
    objective: Objective,
    labels: Sequence[str] = (),
    last: bool = False,
) -> list[Encoding]:
    """Marks each word's first piece, or its `last`. In a causal model, only that has seen it whole.

    A long sentence is read in parts, so that every word gets an output.
    """
    pieces = _encode_sentences([item.texts for item in items], frame)
    room, indices = objective.length - frame.markers(), {tag: i for i, tag in enumerate(labels)}
    encodings = []
    for item, sentence in zip(items, pieces, strict=True):
        # A word that the tokenizer drops still needs a place.
        words = [ids[:room] or [objective.vocabulary.pad] for ids in sentence]
        edges = np.array(list(accumulate(map(len, words), initial=0)))
        tags = [0] * len(words)
        if labels and item.target:
            tags = [NO_TAG if tag is None else indices[tag] for tag in item.target]
        examples, first = [], 0
        while first < len(words):
            stop = int(edges.searchsorted(edges[first] + room, side="right")) - 1
            example, start = frame.around(list(chain.from_iterable(words[first:stop])))
            marks = (
                edges[first + 1 : stop + 1] - 1 if last or objective.causal else edges[first:stop]
            )
            examples.append(example.marked(start + marks - edges[first], tags[first:stop]))
            first = stop
        encodings.append(Encoding(examples))
    return encodings


class Tagging(TaskObjective):
    @property
    def task(self) -> Task:
        return "tagging"

    @property
    def output_width(self) -> int:
        return len(self.settings.labels)

    def encode_items(self, items: Sequence[Item], frame: Frame) -> list[Encoding]:
        return encode_words(items, frame, self, self.settings.labels)

    def losses(self, outputs: Array, rows: ExampleRows) -> Array:
        return class_losses(outputs, rows.labels.clip(min=0))

    def counted(self, rows: ExampleRows) -> Array:
        return rows.marks & (rows.labels != NO_TAG)

    def predict(self, item: Item, encoding: Encoding, outputs: list[np.ndarray]) -> dict[str, Any]:
        return {"prediction": [self.settings.labels[i] for i in np.vstack(outputs).argmax(1)]}

    def grade(self, items: Sequence[Item], predictions: Sequence[dict[str, Any]]) -> list[Tally]:
        return tallies.tags([i.target for i in items], [p["prediction"] for p in predictions])
