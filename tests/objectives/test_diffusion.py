"""On three tokens of two kinds, everything can be enumerated."""

import functools
import itertools

import jax
import numpy as np
import pytest
from scipy.integrate import quad
from support import loss_function, prepare, random_weights, row_of, small_config, stack
from tokenizers import Tokenizer, models

from pretrax.data.framing import Frame
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary
from pretrax.evaluation.denoising import Denoiser
from pretrax.evaluation.likelihood import bound
from pretrax.evaluation.reader import Reader
from pretrax.evaluation.sampling import Sampling
from pretrax.evaluation.scoring import Scorer
from pretrax.objectives.encoder_decoder import logits_and_states
from pretrax.training.blueprint import Blueprint

MASK, TEXTS = 2, list(itertools.product(range(2), repeat=3))


@functools.cache
def toy():
    config = small_config(objective__name="diffusion", model__layers=1)
    blueprint = Blueprint(config.build_objective(Vocabulary(3, mask=MASK)))
    weights, inputs = (
        random_weights(blueprint),
        np.array(list(itertools.product(range(3), repeat=3))),
    )
    logits, _ = logits_and_states(blueprint.objective, blueprint.bind(weights), inputs, None, None)
    return blueprint, weights, dict(zip(map(tuple, inputs.tolist()), np.array(logits), strict=True))


def log_probabilities(text, hidden, classes=3):
    logits = toy()[2][tuple(MASK if i in hidden else token for i, token in enumerate(text))]
    return [jax.nn.log_softmax(logits[i, :classes])[text[i]].item() for i in hidden]


def papers_bound(text):
    """The integral over t of the expected cross-entropy at the hidden tokens, over t."""
    subsets = [s for k in (1, 2, 3) for s in itertools.combinations(range(3), k)]
    costs = {hidden: -sum(log_probabilities(text, hidden)) for hidden in subsets}
    return quad(
        lambda t: sum(t ** len(s) * (1 - t) ** (3 - len(s)) * c / t for s, c in costs.items()), 0, 1
    )[0]


def likelihood(text, classes=3):
    """Tokens are revealed one at a time, in a uniformly random order."""
    orders = itertools.permutations(range(3))
    return np.mean(
        [np.exp(sum(log_probabilities(text, o[i:], classes)[0] for i in range(3))) for o in orders]
    )


def test_the_loss_is_the_papers_bound_and_bounds_the_exact_likelihood():
    blueprint, weights, _ = toy()
    draws = 6000
    rows = stack([row_of([*text, 0], [1, 1, 1, 0]) for text in TEXTS])
    batch = prepare(blueprint.objective, jax.tree.map(lambda x: x.repeat(draws, 0), rows))
    sums = loss_function(blueprint)(weights, batch.examples, None).sums["tokens"]
    assert batch.counts["tokens"].tolist() == [3] * len(sums)
    hidden = np.array(batch.examples.inputs == MASK).reshape(-1, draws, 4)
    for text, each, masks in zip(TEXTS, np.reshape(sums, (-1, draws)), hidden, strict=True):
        patterns, firsts, counts = np.unique(masks, return_index=True, return_counts=True, axis=0)
        chances = np.array([0, 1 / 9, 1 / 9, 1 / 3])[patterns.sum(1)]
        np.testing.assert_allclose(counts / draws, chances, atol=0.02)
        assert chances @ each[firsts] == pytest.approx(papers_bound(text), rel=1e-5)
        assert papers_bound(text) > -np.log(likelihood(text))


def test_a_texts_bound_is_estimated_without_bias():
    blueprint, weights, _ = toy()
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "c"))
    scorer = Scorer(Reader(blueprint, weights), Frame(tokenizer))
    store = TokenStore.from_ids([[list(text)] for text in TEXTS * 8], eos=0)
    sums, _ = bound(scorer, store, 10**5)
    assert -sums[:, 0].mean() == pytest.approx(np.mean(list(map(papers_bound, TEXTS))), rel=0.02)
    assert sums[:, 1].tolist() == [3] * 64


def test_the_sampler_draws_from_that_distribution():
    blueprint, weights, _ = toy()
    sampling, stops = Sampling.of(1, None, None, 0), np.zeros(3, bool)
    samples = Denoiser(blueprint, weights).continuations([[]] * 4000, 3, sampling, stops)
    shares = [samples.count(list(text)) / len(samples) for text in TEXTS]
    np.testing.assert_allclose(shares, [likelihood(text, 2) for text in TEXTS], atol=0.02)
    assert sum(shares) == pytest.approx(1)


def test_a_text_longer_than_a_row_is_written_in_several_whatever_its_neighbours():
    blueprint, weights, _ = toy()
    denoiser, sampling = Denoiser(blueprint, weights, 3), Sampling.of(1, None, None, 0)
    first, second = denoiser.continuations([[0, 1], [1] * 20], 40, sampling, np.zeros(3, bool))
    assert len(first) == len(second) == 40 and MASK not in first + second
    assert denoiser.continuations([[0, 1]], 40, sampling, np.zeros(3, bool)) == [first]
