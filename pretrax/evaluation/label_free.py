"""Two yardsticks that need no labels, and so work on any corpus in any language."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, permutations

import numpy as np

from pretrax.data.spacing import evenly_spaced
from pretrax.data.store import TokenStore
from pretrax.evaluation.features import Features
from pretrax.evaluation.scores import Score, by_owner
from pretrax.evaluation.scoring import CANNOT_SCORE, Scorer
from pretrax.evaluation.word_counts import WordCounts
from pretrax.objectives import tallies

MOST_SENTENCES, LONGEST_SENTENCE = 1000, 24
MOST_QUERIES, LONGEST_PASSAGE, SHORTEST_PASSAGE = 1000, 64, 8
CANDIDATES = 10
MAX_MARKERS = 2


def word_order(scorer: Scorer, store: TokenStore) -> list[Score]:
    """How often a sentence outscores a copy in which three neighbouring words changed places."""
    if scorer.kind is None:
        return [Score.inapplicable("accuracy", CANNOT_SCORE)]
    pairs = list(shuffled_pairs(store, scorer.reader.objective.vocabulary.eos))
    if not pairs:
        return [Score.inapplicable("accuracy", "The text has no sentence of five words.")]
    scores = scorer.totals([ids for pair in pairs for ids in pair]).reshape(-1, 2)
    return [
        Score.of(tallies.preferences("accuracy", scores, [0] * len(pairs)), scoring=scorer.kind)
    ]


def shuffled_pairs(store: TokenStore, eos: int) -> Iterator[tuple[list[int], list[int]]]:
    """The first and last words stay, or a capital or a full stop would give the copy away."""
    rng = np.random.default_rng(0)
    for index in evenly_spaced(len(store.sentences) - 1, MOST_SENTENCES):
        start, stop = store.sentences[index : index + 2]
        stop -= store.tokens[stop - 1] == eos
        edges = np.append(
            np.flatnonzero(store.word_starts[start:stop][: LONGEST_SENTENCE + 1]), stop - start
        )
        edges = start + edges[edges <= LONGEST_SENTENCE]
        words = [store.tokens[a:b].tolist() for a, b in pairwise(edges)]
        if len(words) < 5:
            continue
        at, sentence = rng.integers(1, len(words) - 3), store.tokens[edges[0] : edges[-1]].tolist()
        orders = (
            [*words[:at], *three, *words[at + 3 :]] for three in permutations(words[at : at + 3])
        )
        copies = [[token for word in order for token in word] for order in orders]
        if changed := [copy for copy in copies if copy != sentence]:
            yield sentence, changed[rng.integers(len(changed))]


def retrieval(features: Features | WordCounts, store: TokenStore) -> list[Score]:
    """How often a passage is nearer to another of its document than to nine from elsewhere.

    Each half of the documents is scored with the layer and pooling that did best on the other.
    The items depend on `store` alone. A model with a short context reads each passage's start.
    """
    starts, owners, size = passage_pairs(store, LONGEST_PASSAGE)
    if len(set(owners)) < CANDIDATES:
        return [Score.inapplicable("accuracy", "The text is too short.")]
    # Objectives with the same context length read the same tokens, whatever their markers.
    size = min(size, features.room + min(0, features.frame.markers() - MAX_MARKERS))
    views, rng = features.views(), np.random.default_rng(0)
    cosines = features.cosines(
        *([store.tokens[s : s + size].tolist() for s in side] for side in starts.T)
    )
    credits = np.empty((len(owners), len(views)))
    for index, owner in enumerate(owners):
        others = rng.choice(np.flatnonzero(owners != owner), CANDIDATES - 1, replace=False)
        credits[index] = tallies.credit(cosines[:, index, [index, *others]], 0)
    half = np.unique(owners, return_inverse=True)[1] % 2
    chosen = np.array([credits[half != side].mean(0).argmax() for side in (0, 1)])
    tally = tallies.mean("accuracy", credits[np.arange(len(half)), chosen[half]], 1 / CANDIDATES)
    tally = replace(tally, items=by_owner(tally.items, owners, CANDIDATES))
    return [Score.of(tally, passage_tokens=size, views=[views[i].described() for i in chosen])]


def passage_pairs(store: TokenStore, longest: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Where the two passages of each pair start, the pair's document, and a passage's length.

    With too few documents, the longest are halved until there are enough.
    """
    picked = evenly_spaced(len(store.documents) - 1, 10 * MOST_QUERIES)
    spans = [
        range(*pair)
        for pair in zip(store.documents[picked], store.documents[picked + 1] - 1, strict=True)
    ]
    lengths = sorted(map(len, spans))
    common_length = float(np.median(lengths))
    if len(lengths) >= CANDIDATES:  # Enough documents must hold two passages.
        common_length = min(common_length, lengths[-CANDIDATES])
    size = int(min(longest, max(SHORTEST_PASSAGE, common_length // 2)))
    while size > SHORTEST_PASSAGE and len(_split_spans(spans, size)) < CANDIDATES:
        size -= 1
    spans = _split_spans(spans, size)
    rng, starts, owners = np.random.default_rng(0), [np.empty((0, 2), int)], []
    for owner in evenly_spaced(len(spans), MOST_QUERIES):
        passages = len(spans[owner]) // size
        pairs = min(passages // 2, max(1, MOST_QUERIES // len(spans)))
        starts.append(spans[owner].start + size * rng.choice(passages, (pairs, 2), replace=False))
        owners += [owner] * pairs
    return np.vstack(starts), np.array(owners), size


def _split_spans(spans: list[range], size: int) -> list[range]:
    """Return the spans that hold two passages of `size`, with the longest halved if too few do."""
    spans = [span for span in spans if len(span) >= 2 * size]
    while 0 < len(spans) < CANDIDATES and len(longest_span := max(spans, key=len)) >= 4 * size:
        spans.remove(longest_span)
        spans += [longest_span[: len(longest_span) // 2], longest_span[len(longest_span) // 2 :]]
    return spans
