import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding

from pretrax.training.blueprint import WeightSpec
from pretrax.training.mesh import MeshShape
from pretrax.training.muon import orthogonalize, scale_by_muon


def create_spec(*shape, axes=("layers", "width", "hidden")):
    return WeightSpec(shape, "matrix", axes)


def draw_normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(3, 8, 24), (3, 24, 8)])
def test_float32_updates_and_state_equal_those_of_optax(shape):
    last_axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    reference = optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers={"w": last_axes})
    transform = scale_by_muon(0.9, {"w": create_spec(*shape)}, jnp.float32)
    state = reference.init({"w": jnp.zeros(shape)})
    for seed in range(3):
        gradients = {"w": draw_normal(shape, seed)}
        expected = jax.jit(reference.update)(gradients, state)
        actual = jax.jit(transform.update)(gradients, state)
        jax.tree.map(np.testing.assert_array_equal, actual, expected)
        state = expected[1]


@pytest.mark.parametrize("shape", [(2, 64, 256), (2, 256, 64), (2, 96, 96)])
@pytest.mark.parametrize("magnitude", [1e-6, 1e3])
def test_bfloat16_iterations_apply_the_polynomial_to_the_singular_values(shape, magnitude):
    update = magnitude * draw_normal(shape)
    left, values, right = np.linalg.svd(update.astype(np.float64), full_matrices=False)
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = (left * values[:, None]) @ right
    actual = jax.jit(lambda x: orthogonalize(x, create_spec(*shape)))(jnp.bfloat16(update))
    assert actual.dtype == jnp.bfloat16
    error = np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)
    assert error < 0.03


def compile_on_mesh(mesh_shape, spec):
    mesh = mesh_shape.build()
    sharding = NamedSharding(mesh, mesh_shape.partition(spec))

    def orthogonalize_on_mesh(update):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return orthogonalize(update, spec)

    function = jax.jit(orthogonalize_on_mesh, in_shardings=sharding, out_shardings=sharding)
    return function.lower(jax.ShapeDtypeStruct(spec.shape, jnp.float32)).compile()


@pytest.mark.parametrize(
    ("mesh", "spec"),
    [
        ((8, 1, 1), create_spec(5, 8, 16)),
        ((1, 8, 1), create_spec(3, 8, 16)),
        ((2, 2, 2), create_spec(9, 16, 8, axes=("layers", "hidden", "width"))),
        ((2, 2, 2), create_spec(3, 2, 8, 6, axes=("layers", "experts", "width", None))),
        ((1, 4, 2), create_spec(6, 8, axes=("width", "hidden"))),
    ],
    ids=["replicas", "fewer_layers", "all_axes", "experts", "indivisible_matrix"],
)
def test_every_mesh_gives_the_result_of_one_device(mesh, spec):
    update = draw_normal(spec.shape)
    expected = jax.jit(lambda x: orthogonalize(x, spec))(update)
    actual = compile_on_mesh(MeshShape(*mesh), spec)(update)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("mesh", [(1, 8, 1), (1, 4, 2), (8, 1, 1)], ids=str)
def test_each_device_does_an_eighth_of_the_work_and_holds_no_whole_stack(mesh):
    spec = create_spec(16, 32, 128)
    single = compile_on_mesh(MeshShape(), spec)
    sharded = compile_on_mesh(MeshShape(*mesh), spec)
    assert sharded.cost_analysis()["flops"] < single.cost_analysis()["flops"] / 7
    assert sharded.memory_analysis().temp_size_in_bytes < 4 * np.prod(spec.shape)
