"""A frozen model's vectors for texts and words, from any layer and in several poolings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pretrax.data.examples import Example, ExampleRows
from pretrax.data.framing import Frame
from pretrax.data.tasks.items import Item
from pretrax.evaluation.reader import Reader, deduplicated
from pretrax.objectives import Network, Objective, Targets
from pretrax.objectives.tasks.base import places_of
from pretrax.objectives.tasks.tagging import encode_words
from pretrax.training.blueprint import weights_of
from pretrax.training.given_vectors import TABLE

POOLINGS = ("mean", "first", "last")


class View(NamedTuple):
    layer: int
    """0 is the embeddings, and `model.layers` the final states."""
    pooling: str
    mix: tuple[float, ...] = ()
    """Each layer's share, in the place of one layer."""

    def of(self, states: Float[np.ndarray, "... layers width"]) -> Float[np.ndarray, "... width"]:
        return np.array(self.mix, "f") @ states if self.mix else states[..., self.layer, :]

    def described(self) -> dict[str, Any]:
        return {"pooling": self.pooling} | (
            {"mix": self.mix} if self.mix else {"layer": self.layer}
        )


def _all_layers(
    objective: Objective, network: Network, rows: ExampleRows, targets: Targets
) -> Array:
    encoded = objective.encode(network, rows.tokens, places_of(rows))
    return jnp.stack([targets.pick(x) for x in (*encoded.layer_inputs, encoded.states)], axis=2)


def _embeddings(
    objective: Objective, network: Network, rows: ExampleRows, targets: Targets
) -> Array:
    """The compiler drops the other layers."""
    return _all_layers(objective, network, rows, targets)[:, :, :1]


class Features:
    def __init__(self, reader: Reader, frame: Frame) -> None:
        self.reader, self.frame, self.objective = reader, frame, reader.objective
        self.room = self.objective.reach - frame.markers()

    def views(self, of_words: bool = False) -> list[View]:
        """All that there are to choose from. A causal model's first token has seen no text."""
        poolings = [p for p in POOLINGS if not (self.objective.causal and p == "first")]
        layers = range(self.objective.states[0] + 1)
        poolings = poolings if len(layers) > 1 else ["mean"]
        return [View(layer, p) for layer in layers for p in (["word"] if of_words else poolings)]

    def of_texts(
        self, texts: Sequence[Sequence[int]], views: Sequence[View]
    ) -> Float[np.ndarray, "texts views width"]:
        """Of each text's first `room` tokens. `first` and `last` count markers; `mean` does not."""

        def example(ids: Sequence[int]) -> Example:
            return self.frame.around(ids[: self.room])[0].marked(slice(None))

        stand_in, start = (self.objective.vocabulary.pad,), len(self.frame.opening)
        distinct, order = deduplicated(tuple(ids) or stand_in for ids in texts)
        vectors = np.empty((len(distinct), len(views), self.objective.states[1]), np.float32)
        readout = _all_layers if any(view.layer or view.mix for view in views) else _embeddings
        for index, states in self.reader.read(readout, map(example, distinct)):
            text = states[start : start + min(len(distinct[index]), self.room)]
            pooled = {"mean": text.mean(0), "first": states[0], "last": states[-1]}
            vectors[index] = [view.of(pooled[view.pooling]) for view in views]
        return vectors[order]

    def embed_tokens(self, texts: Sequence[Sequence[int]]) -> Float[np.ndarray, "texts width"]:
        """Return the mean token embedding of each of `texts`, without positions, segments or norm.

        A baseline has no such table, and its layer 0 depends on the token alone.
        """
        network = self.objective.downstream(self.reader.blueprint.bind(self.reader.weights))
        weights = weights_of(network)
        if TABLE not in weights:
            return self.of_texts(texts, [View(0, "mean")])[:, 0]
        table = np.asarray(weights[TABLE])
        vectors = np.empty((len(texts), table.shape[1]), np.float32)
        for index, ids in enumerate(texts):
            vectors[index] = table[list(ids)].mean(0)
        return vectors

    def cosines(
        self, queries: Sequence[Sequence[int]], answers: Sequence[Sequence[int]]
    ) -> Float[np.ndarray, "views queries answers"]:
        """In every view, less the mean of all the texts."""
        vectors = self.of_texts([*queries, *answers], self.views())
        vectors = unit_length(vectors - vectors.mean(0, dtype=float)).swapaxes(0, 1)
        return vectors[:, : len(queries)] @ vectors[:, len(queries) :].swapaxes(1, 2)

    def of_words(
        self, items: Sequence[Item], views: Sequence[View]
    ) -> Float[np.ndarray, "words views width"]:
        """No attention gathers a baseline's pieces, so a word's first and last are averaged."""
        ends = (False, True) if self.objective.own_backbone else (False,)
        return np.mean([self._of_pieces(items, views, last) for last in ends], 0)

    def _of_pieces(self, items: Sequence[Item], views: Sequence[View], last: bool) -> np.ndarray:
        encodings = encode_words(items, self.frame, self.objective, last=last)
        examples = (example for encoding in encodings for example in encoding.examples)
        outputs = self.reader.read(_all_layers, examples)
        parts = {i: np.stack([view.of(states) for view in views], 1) for i, states in outputs}
        return np.concatenate([parts[index] for index in range(len(parts))])


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-3)
