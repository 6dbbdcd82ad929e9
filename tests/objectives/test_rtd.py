import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import PAD, build, loss_function, outcome_of, prepare, random_batches, row_of, stack

from pretrax.objectives import Targets
from pretrax.objectives.metrics import AreaUnderCurve
from pretrax.objectives.rtd import detection_metrics, replace

pytestmark = pytest.mark.integration


def test_a_sample_equal_to_the_original_is_not_replaced():
    targets = Targets(jnp.array([[0, 1, 2]]), jnp.array([[7, 8, 9]]), jnp.array([[1.0, 1, 0]]))
    corrupted, labels = replace(jnp.array([[7, 8, 9, PAD]]), targets, jnp.array([[7, 6, 30]]))
    assert corrupted.tolist() == [[7, 6, 9, PAD]]
    assert labels.tolist() == [[0, 1, 0, 0]]


def test_the_discriminator_scores_every_real_token_and_weighs_fifty():
    blueprint, weights = build("electra")
    weights = jax.tree.map(jnp.zeros_like, weights)
    rows = stack([row_of([7, 8, 9, PAD])])
    counts = prepare(blueprint.objective, rows).counts
    assert (counts["generator"], counts["discriminator"]) == (1, 3)
    sums = outcome_of(blueprint, weights, rows).sums
    assert sums["discriminator"][0] == pytest.approx(3 * np.log(2))
    assert sums["generator"][0] == pytest.approx(np.log(32))
    assert blueprint.objective.term_weights() == {"discriminator": 50}


def test_samples_follow_the_generators_distribution():
    blueprint, weights = build("electra", vocabulary=8, objective__rate=1.0)
    weights = jax.tree.map(jnp.zeros_like, weights)
    shares = np.array([0.1] * 6 + [0.35, 0.05])
    weights["heads.generator_tokens.bias"] = jnp.log(shares)
    metrics = outcome_of(blueprint, weights, stack([row_of([6] * 16)] * 1000)).metrics
    assert metrics["replaced_share"].value() == pytest.approx(0.65, abs=0.012)


@pytest.mark.parametrize("sharing", ["plain", "disentangled"])
def test_the_discriminators_loss_trains_no_weight_of_the_generator(sharing):
    blueprint, weights = build("electra", objective__embedding_sharing=sharing)
    examples = prepare(blueprint.objective, random_batches(blueprint.objective, 2).at(0)).examples
    loss = loss_function(blueprint)
    gradient = jax.jit(jax.grad(lambda w: loss(w, examples, None).sums["discriminator"].sum()))(
        weights
    )
    reached = {name for name, g in gradient.items() if g.any()}
    assert not any(name.startswith("heads.generator") for name in reached)
    assert ("backbone.embeddings.tokens" in reached) == (sharing == "plain")
    assert ("heads.token_difference" in reached) == (sharing == "disentangled")


def test_detection_metrics_on_a_worked_example():
    logits = jnp.array([2.0, -1, 1, -3, -2, -2, 0.5, 9])
    replaced, real = jnp.array([1, 1, 0, 0, 0, 0, 0, 1], bool), jnp.arange(8) < 7
    values = {name: m.value() for name, m in detection_metrics(logits, replaced, real).items()}
    assert values == pytest.approx(
        {
            "accuracy": 4 / 7,
            "majority_baseline": 5 / 7,
            "replaced_share": 2 / 7,
            "precision": 1 / 3,
            "recall": 1 / 2,
            "auc": 8 / 10,
        }
    )
    assert detection_metrics(-jnp.abs(logits), replaced, real)["precision"].value() is None


def test_the_area_under_the_curve_matches_mann_whitney():
    rng = np.random.default_rng(0)
    labels = rng.random(5000) < 0.15
    logits = rng.normal(labels - 2.0)
    exact = stats.mannwhitneyu(logits[labels], logits[~labels]).statistic
    area = AreaUnderCurve.of(jnp.array(logits), jnp.array(labels), jnp.ones(5000)).value()
    assert area == pytest.approx(exact / labels.sum() / (~labels).sum(), abs=1e-3)
