"""The methods before the Transformer, against naive references."""

import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from support import (
    EOS,
    UNK,
    assert_trees_close,
    build,
    outcome_of,
    random_batches,
    random_weights,
    row_of,
    small_config,
    stack,
)

from pretrax.data import cooccurrence
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary
from pretrax.data.word_rows import Subsampled
from pretrax.models import Places
from pretrax.objectives import Targets
from pretrax.objectives.baselines.counts import positive_pmi
from pretrax.objectives.baselines.elmo import spell
from pretrax.objectives.baselines.vectors import VECTORS
from pretrax.training.blueprint import Blueprint
from pretrax.training.optimizers import Schedule
from pretrax.training.planning import Plan


def loss_of(x):
    return np.logaddexp(0, -x)


@pytest.mark.parametrize("name", ["skipgram", "cbow"])
def test_word2vecs_loss_is_that_of_a_loop_over_windows(name):
    blueprint, weights = build(name, objective__window=2, objective__drawn=3)
    tokens, documents, drawn = [6, 7, 8, 7, 9, 10, 11], [1, 1, 1, 1, 2, 2, 3], [12, 7, 13]
    row = row_of(tokens + [0] * 9, documents + [0] * 9)._replace(extras=np.int32(drawn))
    inputs, outputs, expected = np.array(weights[VECTORS]), np.array(weights["heads.contexts"]), 0

    def prediction(hidden, target):
        return loss_of(hidden @ outputs[target]) + 5 * np.mean(loss_of(-outputs[drawn] @ hidden))

    for i, word in enumerate(tokens):
        near = [
            tokens[j]
            for radius, j in itertools.product((1, 2), range(7))
            if 0 < abs(i - j) <= radius and documents[i] == documents[j]
        ]
        if name == "skipgram":
            expected += sum(prediction(inputs[word], other) for other in near) / 2
        elif near:
            expected += prediction(inputs[near].mean(0), word)
    assert outcome_of(blueprint, weights, stack([row])).sums["pairs"][0] == pytest.approx(
        expected, rel=1e-5
    )


def test_subsampling_and_negatives_follow_word2vecs_formulas():
    counts = np.array([16_000, 3_000, 1_000])
    ids = np.random.default_rng(0).permutation(np.repeat([6, 7, 8, UNK], [*counts, 500]))
    store, layout = (
        TokenStore.from_ids([[ids.tolist()]], EOS),
        Subsampled(Vocabulary(9), 2048, 0.05, 4096),
    )
    rows = stack(
        [layout.read(store, i, np.random.default_rng(i)) for i in range(layout.count(store))]
    )
    ratios = 0.05 / (counts / counts.sum())
    kept = np.bincount(rows.tokens[rows.documents > 0])
    assert not kept[:6].any()
    np.testing.assert_allclose(kept[6:] / counts, np.minimum(ratios**0.5 + ratios, 1), atol=0.02)
    drawn = np.bincount(rows.extras.ravel())[6:] / rows.extras.size
    np.testing.assert_allclose(drawn, counts**0.75 / np.sum(counts**0.75), atol=0.01)


@given(
    st.lists(st.lists(st.sampled_from([UNK, 6, 7, 8, 9]), max_size=12), max_size=4),
    st.integers(1, 4),
)
def test_cooccurrences_in_small_bands_are_those_of_a_loop(texts, window):
    texts, expected = [*texts, [6, 7]], Counter()
    for known in ([token for token in text if token != UNK] for text in texts):
        for (i, a), (j, b) in itertools.permutations(enumerate(known), 2):
            expected[a, b] += (abs(i - j) <= window) / abs(i - j)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cooccurrence, "PAIRS_A_BAND", 64)
        patch.setattr(cooccurrence, "TOKENS_AT_ONCE", 5)
        entries = cooccurrence.cooccurrences(
            TokenStore.from_ids([[t] for t in texts], EOS), Vocabulary(10), window
        )
    assert len(entries) == len(+expected)
    assert {(a, b): count for a, b, count in entries.tolist()} == pytest.approx(+expected)


def test_gloves_loss_is_the_papers():
    blueprint, weights = build("glove", objective__x_max=2.0)
    rows, w = random_batches(blueprint.objective, 1).at(0), jax.device_get(weights)
    expected = sum(
        0.5
        * min(1, (x / 2) ** 0.75)
        * (
            w[VECTORS][i] @ w["heads.contexts"][int(j)]
            + w["heads.word_biases"][i, 0]
            + w["heads.context_biases"][int(j), 0]
            - np.log(x)
        )
        ** 2
        for i, j, x, real in zip(rows.tokens[0], *rows.extras[0], rows.documents[0], strict=True)
        if real
    )
    assert outcome_of(blueprint, weights, rows).sums["pairs"][0] == pytest.approx(
        expected, rel=1e-5
    )


def test_the_sparse_step_is_adagrad_one_lookup_at_a_time():
    config = small_config("cbow", objective__subsampling=None, train__batch_size=3)
    stepper, weights = Plan(config, Vocabulary(32)).stepper(), build("cbow")[1]
    objective, rows = stepper.objective, random_batches(stepper.objective, 3).at(0)
    tables = jax.tree.map(np.array, weights)
    squares = {name: np.zeros(32) for name in tables}
    for row in (jax.tree.map(lambda x, i=i: x[i], rows) for i in range(3)):
        ids = objective.lookups(row)
        gradients = jax.jit(jax.grad(objective.row_loss))({n: tables[n][ids[n]] for n in ids}, row)
        for name in ids:
            each = list(
                zip(ids[name].ravel().tolist(), np.reshape(gradients[name], (-1, 16)), strict=True)
            )
            for index, gradient in each:
                squares[name][index] += np.mean(gradient**2)
            for index, gradient in each:
                tables[name][index] -= 0.1 * gradient / np.sqrt(squares[name][index] + 0.1)
    schedule = Schedule.of(config.optimizer, 10, 0, 0.1)
    state, _ = stepper.step(stepper.initialize(0, weights), rows, np.uint32(0), schedule)
    assert_trees_close(state.weights, tables, 1e-4)


def test_positive_pmi_on_a_worked_example():
    # The contexts' counts are 16 and 1, or 8 and 1 to the power of 0.75.
    counts = sparse.csr_array(np.array([[15.0, 0], [1, 1]]))
    expected = np.log([[15 * 9 / (15 * 8), 1], [1, 9 / 2]])
    np.testing.assert_allclose(positive_pmi(counts).toarray(), expected)


def test_lsa_projects_scikit_learns_tfidf_on_its_singular_vectors():
    texts = np.random.default_rng(0).integers(6, 16, (30, 7))
    config = small_config("counts:lsa", model__width=4)
    store = TokenStore.from_ids([[text] for text in texts.tolist()], EOS)
    ours = config.build_objective(Vocabulary(16)).fit([(store, 1.0)], 0)[VECTORS][texts].mean(1)
    rows = TfidfVectorizer(analyzer=list).fit_transform(texts).toarray()
    theirs = rows @ np.linalg.svd(rows)[2][:4].T
    ours, theirs = (abs(x) / np.linalg.norm(x, axis=1, keepdims=True) for x in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_elmo_spells_long_words_of_any_alphabet_apart():
    words = (
        "продолжал",
        "продолжался",
        "internationalization",
        "internationalisation",
        "日本",
        "日木",
    )
    assert len(np.unique(spell(Vocabulary(6, spellings=words), 14), axis=0)) == 6


def test_neither_of_elmos_directions_sees_its_target():
    config = small_config("elmo", objective__filters=(4, 4), model__hidden_width=8)
    blueprint = Blueprint(config.build_objective(Vocabulary(3, spellings=("a", "bc", "d"))))
    weights, strings = random_weights(blueprint), list(itertools.product(range(3), repeat=3))
    rows = [[1, *string] for string in strings] + [[*string, 1] for string in strings]
    sums = outcome_of(blueprint, weights, stack([row_of(row, [1] * 4) for row in rows])).sums
    assert np.exp(-sums["forward"][:27]).sum() == pytest.approx(1, abs=1e-5)
    assert np.exp(-sums["backward"][27:]).sum() == pytest.approx(1, abs=1e-5)
    assert len(np.unique(sums["forward"][:27].round(5))) == 27

    ids, documents = (
        jnp.array([[1, 2, 0, 2, 1], [2, 1, 0, 0, 0]]),
        jnp.array([[1, 1, 1, 2, 2], [1, 1, 0, 0, 0]]),
    )
    targets = Targets(jnp.array([[3, 4], [0, 1]]), jnp.array([[2, 1]] * 2), jnp.ones((2, 2)))
    score = jax.jit(
        lambda w: blueprint.objective.token_scores(
            blueprint.bind(w), ids, Places(0 * ids, documents), targets
        )
    )
    np.testing.assert_allclose(*score(weights), atol=1e-6)  # packed after another text, and alone


@pytest.mark.parametrize("method", ["tfidf", "cooccurrence"])
def test_counts_weight_their_sources_like_repeated_text(method):
    first = [[[6, 7, 8, 6]]] * 4
    second = [[[8, 9, 10, 7]]] * 4
    config = small_config("counts", objective__method=method, model__width=4)
    objective = config.build_objective(Vocabulary(16))
    sources = [(TokenStore.from_ids(first, 5), 0.75), (TokenStore.from_ids(second, 5), 0.25)]
    repeated = TokenStore.from_ids(first + first[:2] + second[:2], 5)
    expected = objective.fit([(repeated, 1.0)], 0)[VECTORS]
    np.testing.assert_allclose(objective.fit(sources, 0)[VECTORS], expected, atol=1e-6)
