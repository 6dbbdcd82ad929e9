"""What `model.precision=float32` and `train.deterministic` guarantee on the first device."""

import shutil

import jax
import numpy as np
import optax
import pytest
from support import build, logged, train
from test_accelerator import loss_and_gradient

from pretrax.training.stored import StoredRun


def test_float32_gradient_matches_the_cpu_beyond_tf32_accuracy():
    blueprint, weights = build("switch", model__precision="float32", model__width=64)
    weights = jax.tree.map(lambda weight: np.asarray(weight) / 4, weights)
    _, gradient = loss_and_gradient(blueprint, weights)
    with jax.default_device(jax.devices("cpu")[0]):
        _, expected = loss_and_gradient(blueprint, weights)
    difference = jax.tree.map(np.subtract, gradient, expected)
    assert optax.tree.norm(difference) < 2e-5 * optax.tree.norm(expected)  # TF32 gives 5e-4


@pytest.mark.parametrize("preset", ["gpt2", "xlnet"])
def test_deterministic_run_resumes_bit_for_bit(tmp_path, corpus, preset):
    settings = corpus | {
        "model.width": 128,
        "data.length": 256,
        "train.steps": 8,
        "train.checkpoint_every": 4,
        "train.keep_checkpoints": 3,
    }
    train(tmp_path / "whole", settings, preset, train__deterministic=True)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed" / "checkpoints" / "8")
    (tmp_path / "resumed" / "result.json").unlink()
    result = train(tmp_path / "resumed", settings, preset, train__deterministic=True)

    expected, actual = (StoredRun(tmp_path / name).weights()[0] for name in ("whole", "resumed"))
    for name, weight in expected.items():
        np.testing.assert_array_equal(actual[name], weight, err_msg=name)

    default_result = train(tmp_path / "default", settings, preset)
    assert result["valid_loss"] == pytest.approx(default_result["valid_loss"], abs=0.01)
    assert result["valid_loss"] < logged(tmp_path / "whole")[0]["loss"]
