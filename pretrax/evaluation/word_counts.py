"""Sparse features, with a column for each word: a run's, or the TF-IDF that comparisons show."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pretrax.data.boundaries import UNSPACED_SCRIPTS
from pretrax.data.framing import Frame
from pretrax.evaluation.features import View
from pretrax.objectives.baselines.counts import Counted, count_matrix

Vectorize = Callable[[Sequence[str]], Any]
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
WORD = rf"(?:[^\W{UNSPACED_SCRIPTS}]|[{_MARKS}])+|\S"
"""Scripts without spaces go by character."""


class WordCounts:
    """TF-IDF of lower-cased words, fitted to the texts at hand. It needs no pretraining."""

    def __init__(self, frame: Frame, reach: int) -> None:
        self.frame, self.room = frame, reach - frame.markers()

    def fitted(self, texts: Sequence[str]) -> Vectorize:
        from sklearn.feature_extraction.text import TfidfVectorizer

        return TfidfVectorizer(token_pattern=WORD, dtype=np.float32).fit([*texts, "."]).transform

    def views(self) -> list[View]:
        return [View(0, "mean")]

    def cosines(
        self, queries: Sequence[Sequence[int]], answers: Sequence[Sequence[int]]
    ) -> np.ndarray:
        texts = self.frame.tokenizer.decode_batch([*queries, *answers])
        rows = self.fitted(texts)(texts)
        return (rows[: len(queries)] @ rows[len(queries) :].T).toarray()[None]


class TokenCounts(WordCounts):
    """Of a run's own tokens, with the weights that it has from its corpus."""

    def __init__(self, frame: Frame, objective: Counted, weights: np.ndarray) -> None:
        super().__init__(frame, objective.reach)
        self.objective, self.weights = objective, weights

    def fitted(self, texts: Sequence[str]) -> Vectorize:
        return self.rows

    def rows(self, texts: Sequence[str]) -> Any:
        from sklearn.preprocessing import normalize

        counts = count_matrix(self.frame.ids(texts), self.objective.vocabulary)
        counts = counts.sign() if self.objective.settings.method == "bag" else counts
        return normalize(counts.multiply(self.weights).tocsr())
