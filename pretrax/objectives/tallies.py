"""The usual scores, each as sums over independent items, so that one bootstrap serves them all."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, pairwise
from typing import Any

import numpy as np
from jaxtyping import Float

from pretrax.data.boundaries import has_unspaced_script

RESAMPLES = 1000
TIE = 1e-5
"""Scores within this share of one another are equal: rounding must not break a tie."""


def ratio(sums: np.ndarray) -> float:
    return sums[0] / sums[1] if sums[1] else 0.0


@dataclass(frozen=True)
class Tally:
    metric: str
    items: Float[np.ndarray, "items k"]
    count: int
    """Of the rows, words or tokens that were scored."""
    chance: float
    """The score of a model that knows nothing of the input."""
    reduce: Callable[[np.ndarray], float] = ratio
    """From the sum of `items` to the score."""
    higher_is_better: bool = True

    def value(self) -> float:
        return float(self.reduce(self.items.sum(0)))

    @cached_property
    def resampled(self) -> list[float]:
        """The score on bootstrap samples of the items. Every model gets the same, so they pair."""
        rng, count = np.random.default_rng(0), len(self.items)
        draws = (rng.integers(count, size=count) for _ in range(RESAMPLES))
        times = (np.bincount(draw, minlength=count) for draw in draws)
        return [float(self.reduce(each @ self.items)) for each in times]


def mean(metric: str, values: Collection[Any], chance: float) -> Tally:
    return Tally(metric, np.c_[values, np.ones(len(values))], len(values), chance)


def credit(scores: Float[np.ndarray, "... choices"], right: int) -> Float[np.ndarray, "..."]:
    """1 if the right one scores highest. Those that tie share the point."""
    peak = scores.max(-1, keepdims=True)
    best = peak - scores <= TIE * np.maximum(1, abs(peak))
    return best[..., right] / best.sum(-1)


def preferences(metric: str, scores: Collection[np.ndarray], right: Sequence[int]) -> Tally:
    chance = float(np.mean([1 / len(each) for each in scores]))
    return mean(metric, list(map(credit, scores, right, strict=True)), chance)


def perplexity(metric: str, nats_and_tokens: np.ndarray, vocabulary: int) -> Tally:
    tokens = round(nats_and_tokens[:, 1].sum())
    return Tally(metric, nats_and_tokens, tokens, vocabulary, lambda s: np.exp(ratio(s)), False)


def _majority_share(labels: Sequence[str]) -> float:
    return max(Counter(labels).values()) / len(labels)


def classes(gold: Sequence[str], predicted: Sequence[str]) -> list[Tally]:
    right = [a == b for a, b in zip(gold, predicted, strict=True)]
    return [mean("accuracy", right, _majority_share(gold))]


def correlations(gold: Sequence[float], predicted: Sequence[float]) -> list[Tally]:
    from scipy.stats import rankdata

    def correlation(sums: np.ndarray) -> float:
        x, y, xx, yy, xy = sums[1:] / sums[0]
        spread = (xx - x * x) * (yy - y * y)
        if spread <= 0:
            return 0.0
        return np.clip((xy - x * y) / np.sqrt(spread), -1, 1)  # Rounding can exceed the range.

    def tally(metric: str, x: np.ndarray, y: np.ndarray) -> Tally:
        x, y = x - np.median(x), y - np.median(y)  # which leaves a constant at exactly 0
        moments = np.c_[np.ones(len(x)), x, y, x * x, y * y, x * y]
        return Tally(metric, moments, len(x), 0.0, correlation)

    both = np.array([gold, predicted], np.float64)
    return [tally("spearman", *rankdata(both, axis=1)), tally("pearson", *both)]


def error(gold: Sequence[float], predicted: Sequence[float]) -> Tally:
    squares = np.c_[np.subtract(gold, predicted) ** 2, np.ones(len(gold))]
    return Tally("rmse", squares, len(gold), float(np.std(gold)), lambda s: ratio(s) ** 0.5, False)


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each one's type, start and end. As in conlleval, an I- with nothing to go on starts one."""
    found, start = set(), 0
    parts = [(tag[0].upper(), tag[2:]) if len(tag) > 2 else ("O", "") for tag in [*tags, "O"]]
    for end, ((place, kind), (following, next_kind)) in enumerate(pairwise(parts), 1):
        if place in "ELSU" or following not in "IEL" or next_kind != kind:
            if kind:
                found.add((kind, start, end))
            start = end
    return found


def tags(gold: Sequence[Sequence[str | None]], predicted: Sequence[Sequence[str]]) -> list[Tally]:
    """Return the accuracy by word and, before it, the entity F1 if the tags look like B-PER.

    A word whose `gold` tag is None is not scored.
    """
    pairs = []
    for gold_tags, predicted_tags in zip(gold, predicted, strict=True):
        is_tagged = [tag is not None for tag in gold_tags]
        kept_tags = [tag for tag in gold_tags if tag is not None]
        pairs.append((kept_tags, list(compress(predicted_tags, is_tagged))))
    words = [tag for row, _ in pairs for tag in row]
    counts = [(sum(a == b for a, b in zip(x, y, strict=True)), len(x)) for x, y in pairs]
    accuracy = Tally("accuracy", np.array(counts, float), len(words), _majority_share(words))
    if not all(re.fullmatch("O|[BIESLU][-_].+", tag, re.IGNORECASE) for tag in set(words)):
        return [accuracy]
    spans = [(entities(x), entities(y)) for x, y in pairs]
    counts = [(2 * len(x & y), len(x) + len(y)) for x, y in spans]
    return [Tally("entity_f1", np.array(counts, float), sum(len(x) for x, _ in spans), 0), accuracy]


def _answer_words(text: str) -> list[str]:
    """As SQuAD compares them: without case, punctuation or articles. Chinese goes by character."""

    def is_punctuation(character: str) -> bool:
        return character in string.punctuation or unicodedata.category(character)[0] == "P"

    kept = (
        f" {c} " if has_unspaced_script(c) else c for c in text.lower() if not is_punctuation(c)
    )
    return [word for word in "".join(kept).split() if word not in ("a", "an", "the")]


def answers(gold: Sequence[Sequence[str]], predicted: Sequence[str]) -> list[Tally]:
    """F1 and exact match, each against the nearest of a question's right answers.

    A question without any is unanswerable, and the empty prediction is right, as in SQuAD 2.0.
    """

    def compare(answer: str, guess: str) -> tuple[float, bool]:
        ours, theirs = _answer_words(guess), _answer_words(answer)
        shared = (Counter(ours) & Counter(theirs)).total()
        return 1 if ours == theirs else 2 * shared / (len(ours) + len(theirs)), ours == theirs

    chance = sum(not each for each in gold) / len(gold)
    pairs = zip((each or [""] for each in gold), predicted, strict=True)
    f1, exact = zip(*(max(compare(a, guess) for a in each) for each, guess in pairs), strict=True)
    return [mean("f1", f1, chance), mean("exact_match", exact, chance)]
