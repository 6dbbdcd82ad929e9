"""Single words: their similarity, their analogies and their neighbours.

A word's vector is the mean of its token embeddings. A word with an unknown token has none.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from pretrax.data.tasks.items import Item
from pretrax.errors import PretraxError
from pretrax.evaluation.features import Features, unit_length
from pretrax.evaluation.scores import Score
from pretrax.objectives import tallies

NO_WORD_VECTORS = "With a feature for each word, no two words are alike."
QUESTIONS_AT_ONCE = 256
FEWEST_COVERED = 3


def vectors_of(
    features: Features, words: Sequence[str]
) -> tuple[dict[str, int], Float[np.ndarray, "known width"]]:
    """Of unit length, with each one's place. Of words that differ in case, the first counts."""
    special, known = set(features.objective.vocabulary.special), dict[str, list[int]]()
    for word, ids in zip(words, features.frame.encode_spaced_words(words), strict=True):
        if ids and special.isdisjoint(ids):
            known.setdefault(word.casefold(), ids)
    vectors = features.embed_tokens(list(known.values()))
    return {word: place for place, word in enumerate(known)}, unit_length(vectors)


def whole_words(features: Features) -> list[str]:
    """Those that are one token."""
    ids = features.objective.vocabulary.ordinary()[:, None].tolist()
    words = [text.strip() for text in features.frame.tokenizer.decode_batch(ids)]
    again = features.frame.encode_spaced_words(words)
    return [word for word, a, b in zip(words, ids, again, strict=True) if a == b and _is_word(word)]


def _is_word(text: str) -> bool:
    """Of letters, digits and marks, such as the vowel signs of Hindi."""
    return bool(text) and all(unicodedata.category(c)[0] in "LMN" for c in text)


def word_scores(features: Features, kind: str, items: Sequence[Item]) -> list[Score]:
    """Rows with an unknown word are left out. "coverage" is the share of the others."""
    asked, analogies = [word for item in items for word in item.texts], kind == "analogies"
    places, vectors = vectors_of(
        features, [*dict.fromkeys(asked), *(whole_words(features) if analogies else ())]
    )
    covered = [item for item in items if all(word.casefold() in places for word in item.texts)]
    if len(covered) < FEWEST_COVERED:
        return [
            Score.inapplicable(
                "accuracy" if analogies else "spearman", "It knows too few of the words."
            )
        ]
    rows = np.array([[places[word.casefold()] for word in item.texts] for item in covered])
    coverage = len(covered) / len(items)
    if not analogies:
        cosines = vectors[rows].prod(1).sum(-1).round(6)
        return [
            Score.of(t, coverage=coverage)
            for t in tallies.correlations([i.target for i in covered], cosines)
        ]
    parts = np.array_split(rows, -(-len(rows) // QUESTIONS_AT_ONCE))
    right, groups = np.concatenate([_solves(vectors, part) for part in parts]), defaultdict(list)
    for item, credit in zip(covered, right, strict=True):
        groups[item.target].append(credit)
    by_group = {name: float(np.mean(credits)) for name, credits in groups.items() if name}
    tally = tallies.mean("accuracy", right, 1 / len(vectors))
    return [Score.of(tally, coverage=coverage, candidates=len(vectors), groups=by_group)]


def _solves(vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Whether d is the word nearest to b - a + c, those three aside."""
    a, b, c = vectors[rows[:, :3].T]
    cosines = (b - a + c) @ vectors.T
    np.put_along_axis(cosines, rows[:, :3], -np.inf, 1)
    return cosines.argmax(1) == rows[:, 3]


def neighbours(features: Features, words: Sequence[str], count: int) -> list[list[dict[str, Any]]]:
    if count < 1:
        raise PretraxError("Ask for 1 or more neighbours.")
    places, vectors = vectors_of(features, candidates := [*words, *whole_words(features)])
    spelt = {word.casefold(): word for word in reversed(candidates)}
    names, found = [spelt[key] for key in places], []
    for word in words:
        if (place := places.get(word.casefold())) is None:
            raise PretraxError(f"This model does not know the word {word!r}. Try a commoner one.")
        cosines = vectors @ vectors[place]
        nearest = [other for other in np.argsort(-cosines)[: count + 1] if other != place][:count]
        found.append([{"word": names[other], "cosine": cosines[other].item()} for other in nearest])
    return found
