"""Probes of a frozen model. The layer, pooling and penalty come from training rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import optimize, sparse, special
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from pretrax.data.spacing import evenly_spaced
from pretrax.data.tasks.columns import Kind
from pretrax.data.tasks.items import Item
from pretrax.data.tasks.labels import label_set
from pretrax.data.tasks.splits import hold_out
from pretrax.errors import PretraxError
from pretrax.evaluation.features import Features, View, unit_length
from pretrax.evaluation.scores import Score
from pretrax.evaluation.word_counts import WordCounts
from pretrax.objectives import tallies
from pretrax.objectives.tallies import Tally
from pretrax.objectives.tasks.base import ids_of

ROWS_TO_CHOOSE_ON, ROWS_TO_FIT = 3000, 20_000
WORDS_A_ROW = 4
"""For those limits, a row of tagging counts as this many."""
PENALTIES, SPARSE_PENALTIES = (1000, 100, 10, 1), (1, 0.3, 0.1)
VIEW_PENALTIES = (1, 10, 100)
"""For each feature. Under the first alone, a weak signal overfits and loses to a constant view."""


@dataclass(frozen=True)
class Learner:
    kind: Kind
    classifier: str = "logistic"

    def fitted(self, penalty: float, x: Any, y: np.ndarray) -> Any:
        if self.kind != "regression" and len(set(y)) < 2:
            raise PretraxError("A probe needs more training rows of each label. Add some.")
        # On the many rows and classes of tagging, L-BFGS takes up to twice as long.
        solver = "newton-cg" if self.kind == "tagging" else "lbfgs"
        model = {
            "ridge": Ridge(penalty),
            "logistic": LogisticRegression(alpha=penalty, solver=solver, max_iter=2000),
            "naive_bayes": MultinomialNB(alpha=penalty) if sparse.issparse(x) else GaussianNB(),
            "tree": DecisionTreeClassifier(
                min_samples_leaf=max(1, round(10 * penalty**0.5)), random_state=0
            ),
        }["ridge" if self.kind == "regression" else self.classifier]
        if sparse.issparse(x):
            return model.fit(x, y)
        # Features that differ only by rounding must not be blown up to unit variance.
        return make_pipeline(StandardScaler(), model).fit(np.round(x.astype(float), 4), y)

    def penalty(self, x: Any, fitting: Sequence[Item], checking: Sequence[Item]) -> float:
        """`x` has the rows of both."""
        y = _targets(fitting)

        def merit(penalty: float) -> float:
            predicted = self.fitted(penalty, x[: len(y)], y).predict(x[len(y) :])
            return _grade(self.kind, checking, predicted)[0].value()

        return max(SPARSE_PENALTIES if sparse.issparse(x) else PENALTIES, key=merit)

    def tallies(
        self, penalty: float, x: Any, train: Sequence[Item], scored: Sequence[Item]
    ) -> list[Tally]:
        y = _targets(train)
        return _grade(self.kind, scored, self.fitted(penalty, x[: len(y)], y).predict(x[len(y) :]))


def probe(
    features: Features | WordCounts,
    kind: Kind,
    train: Sequence[Item],
    scored: Sequence[Item],
    classifier: str = "logistic",
) -> list[Score]:
    if kind != "regression":
        label_set(train, scored)
    share, learner = WORDS_A_ROW if kind == "tagging" else 1, Learner(kind, classifier)
    sample, train = (
        [train[i] for i in evenly_spaced(len(train), most // share)]
        for most in (ROWS_TO_CHOOSE_ON, ROWS_TO_FIT)
    )
    if isinstance(features, WordCounts):
        return _of_counts(features, learner, sample, train, scored)
    details: dict[str, Any] = {}
    if _is_similarity(kind, train):
        view, results = _similarity(features, sample, scored)
    else:
        view, penalty = _choose(features, learner, sample)
        x = _inputs(features, kind, [*train, *scored], [view])[:, 0]
        results = learner.tallies(penalty, x, train, scored)
        details = {"penalty": penalty, "fitted_on": len(train)}
    if kind != "tagging":
        cut = (max(map(len, texts)) > features.room for texts in ids_of(scored, features.frame))
        details["truncated"] = sum(cut)
    return [Score.of(tally, **view.described(), **details) for tally in results]


def _is_similarity(kind: Kind, items: Sequence[Item]) -> bool:
    return kind == "regression" and len(items[0].texts) == 2


def _of_counts(
    features: WordCounts,
    learner: Learner,
    sample: Sequence[Item],
    train: Sequence[Item],
    scored: Sequence[Item],
) -> list[Score]:
    vectorize = features.fitted([text for item in train for text in item.texts])

    def sides(items: Sequence[Item]) -> list[Any]:
        if learner.kind == "tagging":
            return [
                vectorize([f" {word}" for item in items for word in item.texts])[
                    _find_tagged(items)
                ]
            ]
        return [vectorize(texts) for texts in zip(*(item.texts for item in items), strict=True)]

    def inputs(items: Sequence[Item]) -> Any:
        u, *v = sides(items)
        return sparse.hstack([u, v[0], abs(u - v[0]), u.multiply(v[0])], "csr") if v else u

    if _is_similarity(learner.kind, train):
        u, v = sides(scored)
        cosines = np.asarray(u.multiply(v).sum(1)).ravel().round(5)
        return [Score.of(tally) for tally in _grade("regression", scored, cosines)]
    fitting, checking = hold_out(sample, 0.25)
    penalty = learner.penalty(inputs(fitting + checking), fitting, checking)
    results = learner.tallies(penalty, inputs([*train, *scored]), train, scored)
    return [Score.of(tally, penalty=penalty, fitted_on=len(train)) for tally in results]


def _vectors(
    features: Features, items: Sequence[Item], views: Sequence[View]
) -> Float[np.ndarray, "texts items views width"]:
    vectors = features.of_texts(
        features.frame.ids([t for item in items for t in item.texts]), views
    )
    return vectors.reshape(len(items), -1, *vectors.shape[1:]).swapaxes(0, 1)


def _inputs(
    features: Features, kind: Kind, items: Sequence[Item], views: Sequence[View]
) -> Float[np.ndarray, "rows views features"]:
    """The texts of a pair are read apart, and joined as in SentEval."""
    if kind == "tagging":
        return features.of_words(items, views)[_find_tagged(items)]
    u, *v = _vectors(features, items, views)
    return np.concatenate([u, v[0], abs(u - v[0]), u * v[0]], axis=-1) if v else u


def _targets(items: Sequence[Item]) -> np.ndarray:
    return np.hstack(list(map(_get_target, items)))


def _get_target(item: Item) -> Any:
    """Return the label or score of `item`, or the tags of the words that have one."""
    if isinstance(item.target, tuple):
        return [tag for tag in item.target if tag is not None]
    return item.target


def _find_tagged(items: Sequence[Item]) -> np.ndarray:
    """Return the indices of the words that have a tag, among all the words of `items`."""
    return np.flatnonzero([tag is not None for item in items for tag in item.target])


def _grade(kind: Kind, items: Sequence[Item], predicted: np.ndarray) -> list[Tally]:
    gold = list(map(_get_target, items))
    each = iter(predicted.tolist())
    if kind == "tagging":
        return tallies.tags(gold, [list(islice(each, len(tags))) for tags in gold])
    return (tallies.correlations if kind == "regression" else tallies.classes)(gold, list(each))


def _choose(features: Features, learner: Learner, sample: Sequence[Item]) -> tuple[View, float]:
    """The view by a ridge regression's squared error, which is quick; then the penalty."""
    (fitting, checking), kind = hold_out(sample, 0.25), learner.kind
    views, split = features.views(of_words=kind == "tagging"), len(_targets(fitting))
    x, y = _inputs(features, kind, fitting + checking, views), _targets(fitting + checking)
    numeric = y if kind == "regression" else (y[:, None] == np.unique(y)).astype(float)

    def error_under(penalty: float, inputs: np.ndarray) -> float:
        ridge = Learner("regression").fitted(penalty, inputs[:split], numeric[:split])
        return np.square(ridge.predict(inputs[split:]) - numeric[split:]).sum()

    def error(inputs: np.ndarray) -> float:
        tried = VIEW_PENALTIES[:1] if kind == "tagging" else VIEW_PENALTIES  # words are plenty
        return min(error_under(each * inputs.shape[-1], inputs) for each in tried)

    best = min(range(len(views)), key=lambda index: error(x[:, index]))
    view, inputs = views[best], x[:, best]
    if features.objective.mixes_layers:
        layers = x[:, [other.pooling == view.pooling for other in views]]
        start = np.vstack([np.zeros(layers.shape[1]), np.eye(layers.shape[1])])
        options = {"initial_simplex": start, "maxfev": 30}
        found = optimize.minimize(
            lambda w: error(special.softmax(w) @ layers),
            start[0],
            method="Nelder-Mead",
            options=options,
        )
        view = view._replace(mix=tuple(special.softmax(found.x).round(3).tolist()))
        inputs = view.of(layers)
    return view, learner.penalty(inputs, fitting, checking)


def _similarity(
    features: Features, sample: Sequence[Item], scored: Sequence[Item]
) -> tuple[View, list[Tally]]:
    """The cosine of the two vectors, less the training mean. Nothing is fitted."""
    views = features.views()
    vectors = _vectors(features, sample, views)
    centres = vectors.mean((0, 1), dtype=float)

    def graded(items: Sequence[Item], pairs: np.ndarray, index: int) -> list[Tally]:
        cosines = unit_length(pairs - centres[index]).prod(0).sum(-1)
        return _grade("regression", items, cosines.round(5))

    best = max(range(len(views)), key=lambda i: graded(sample, vectors[:, :, i], i)[0].value())
    return views[best], graded(scored, _vectors(features, scored, [views[best]])[:, :, 0], best)
