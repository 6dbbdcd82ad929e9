import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pretrax.training.checkpoints import _inspect


@pytest.mark.parametrize("last", [1.0, np.inf])
def test_an_accelerators_checksum_is_a_cpus(monkeypatch, last):
    """A checkpoint that one wrote must open on the other."""
    values = np.append(np.random.default_rng(0).normal(size=999), last)
    arrays = {kind: jnp.asarray(values, kind) for kind in ("float32", "bfloat16")}
    arrays["step"] = jnp.int32(7)
    on_cpu = _inspect(arrays)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert _inspect(arrays) == on_cpu
    assert on_cpu[1] == np.isfinite(last)
