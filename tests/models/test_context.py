import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from pretrax.models import Context


def context(rows=slice(None), training=True):
    return Context.seeded(jax.random.split(jax.random.key(0), 8)[rows], jax.random.key(1), training)


def test_noise_is_uniform_and_independent_across_rows_draws_layers_and_neighbours():
    shared, shape = context(), (8, 20_000)
    draws = [shared.uniform(shape), shared.uniform(shape)]
    draws += [shared.fork(layer).uniform(shape) for layer in range(2)]
    noise = np.concatenate(draws)
    assert 0 < noise.min() < noise.max() < 1
    assert stats.kstest(noise.ravel(), "uniform").pvalue > 0.01
    correlations = np.corrcoef(np.concatenate([noise, np.roll(noise, 1, axis=1)])) - np.eye(64)
    assert np.abs(correlations).max() < 5 / 20_000**0.5


def test_a_rows_noise_does_not_depend_on_the_rows_beside_it():
    np.testing.assert_array_equal(
        context().uniform((8, 9))[2:4], context(slice(2, 4)).uniform((2, 9))
    )


def test_dropout_keeps_the_mean_and_is_off_outside_training():
    ones = jnp.ones((8, 10_000))
    dropped = context().dropout(ones, 0.25)
    np.testing.assert_allclose(np.unique(dropped), [0, 4 / 3])
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert context(training=False).dropout(ones, 0.25).min() == 1
