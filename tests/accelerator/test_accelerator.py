"""The first device, in bfloat16 and with its own kernels, against a CPU in float32."""

import itertools
import json
import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from support import (
    PAPERS,
    build,
    logged,
    loss_function,
    outcome_of,
    prepare,
    random_batches,
    row_of,
    stack,
    train,
)

import pretrax
from pretrax.objectives.plm import Permuted
from pretrax.objectives.targets import Targets
from pretrax.training import losses

ROUNDED = {"model__precision": "bfloat16", "model__width": 32}
CASES = [
    *((preset, {}) for preset in (*PAPERS, "modernbert", "t5")),
    ("speedrun", {"objective__isolate_documents": True}),
    *(("modern", {"objective__name": n}) for n in ("plm", "memory_lm", "prefix_lm", "diffusion")),
]
STRINGS = np.array(list(itertools.product(range(3), repeat=4)))


def loss_and_gradient(blueprint, weights):
    batch = prepare(blueprint.objective, random_batches(blueprint.objective, 16).at(0))
    run = jax.jit(lambda w, batch: losses.gradients(blueprint, w, batch, jax.random.key(0), 1))
    gradient, totals, _ = run(weights, batch)
    return jax.device_get((totals.loss(blueprint.objective), gradient))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(("preset", "settings"), CASES)
def test_the_loss_and_every_gradient_are_the_cpus(preset, settings, dropout):
    blueprint, weights = build(preset, 37, model__dropout=dropout, **ROUNDED, **settings)
    weights = jax.tree.map(lambda weight: np.asarray(weight) / 2, weights)
    loss, gradient = loss_and_gradient(blueprint, weights)
    with jax.default_device(jax.devices("cpu")[0]):
        plain = blueprint.with_model(precision="float32", attention="dense")
        expected_loss, expected = loss_and_gradient(plain, weights)
    assert loss == pytest.approx(expected_loss, rel=2e-3)
    # A key's bias has no gradient but for rounding.
    noise = 1e-4 * optax.tree.norm(expected)
    for name, exact in expected.items():
        assert np.linalg.norm(gradient[name] - exact) < 0.1 * np.linalg.norm(exact) + noise, name


@pytest.mark.parametrize("preset", ["modern", "speedrun", "gpt3", "transformer_xl"])
def test_causal_probabilities_sum_to_one(preset):
    rows = stack([row_of([1, *string], [1] * 5) for string in STRINGS])
    outcome = outcome_of(*build(preset, vocabulary=3, **ROUNDED), rows)
    assert np.exp(-outcome.sums["tokens"]).sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("preset", ["modern", "speedrun", "xlnet"])
def test_permutation_probabilities_sum_to_one(preset):
    blueprint, weights = build(preset, vocabulary=3, objective__name="plm", **ROUNDED)
    rows, count = stack([row_of(string, [1] * 4) for string in STRINGS]), len(STRINGS)
    targets = Targets(np.tile(np.arange(4), (count, 1)), STRINGS, np.ones(STRINGS.shape))
    batch = Permuted(rows, np.tile([3, 1, 4, 2], (count, 1)), targets)
    carry = blueprint.objective.initial_carry(count, True)
    outcome = loss_function(blueprint)(weights, batch, carry)
    assert np.exp(-outcome.sums["tokens"]).sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("objective", ["clm", "mlm", "plm"])
def test_a_run_learns_as_on_a_cpu_and_scores_the_same_there(tmp_path, corpus, objective):
    settings = {"train.steps": 60, "optimizer.name": "muon", "objective.name": objective}
    config = pretrax.get_config("modern", corpus | settings | {"train.batch_size": 32})
    here = train(tmp_path / "here", corpus | settings, train__batch_size=32, **ROUNDED)
    config.model.width, text = ROUNDED["model__width"], "The cat carried a lantern."
    script = (
        "import json, sys, pretrax\n"
        "result = pretrax.train(json.loads(sys.argv[1]), 'there')\n"
        "print(json.dumps([result['valid_loss'], float(pretrax.load('here').score(sys.argv[2]))]))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script, config.to_json(), text],
        cwd=tmp_path,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    loss, score = json.loads(printed.splitlines()[-1])
    assert here["valid_loss"] < logged(tmp_path / "here")[0]["loss"] - 1
    assert here["valid_loss"] == pytest.approx(loss, abs=0.03)
    assert pretrax.load(tmp_path / "here").score(text) == pytest.approx(score, rel=1e-4)
