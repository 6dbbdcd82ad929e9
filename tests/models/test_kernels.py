"""Each kernel against the dense one. The fused ones run in an interpreter or a stand-in here."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from attention_cases import create_cases
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.pallas import mosaic_gpu
from jax.experimental.pallas.ops.tpu import splash_attention
from support import PAPERS, assert_trees_close, build, prepare, random_batches, slow

import pretrax
from pretrax.api import checked
from pretrax.errors import PretraxError
from pretrax.models import ModelSettings, Places, Visibility, block_mask, kernels
from pretrax.models.kernel_check import (
    AttentionCase,
    create_problem,
    create_visibility,
    measure_error,
)
from pretrax.training import kernel_validation, losses
from pretrax.training.mesh import MeshShape
from pretrax.training.planning import plan_without_text

pytestmark = pytest.mark.integration

CASES = create_cases(128)
NATIVE_TO_CUDNN = {"unmasked", "causal", "causal window", "grouped queries"}
EXPECTED_KERNELS = {
    "mosaic": dict.fromkeys(CASES, "mosaic") | dict.fromkeys(NATIVE_TO_CUDNN, "cudnn"),
    "cudnn": dict.fromkeys(CASES, "cudnn") | {"dropout": "dense", "all rules": "dense"},
    "splash": dict.fromkeys(CASES, "dense")
    | dict.fromkeys([*NATIVE_TO_CUDNN, "window", "padding", "documents"], "splash"),
}


@pytest.fixture
def without_accelerators(monkeypatch):
    def reference(*arrays, implementation, **options):
        return attention(*arrays, implementation="xla", **options)

    attention, make = jax.nn.dot_product_attention, splash_attention.make_splash_mha_single_device
    monkeypatch.setattr(jax.nn, "dot_product_attention", reference)
    interpreted = functools.partial(make, interpret=True)
    monkeypatch.setattr(splash_attention, "make_splash_mha_single_device", interpreted)


@pytest.mark.parametrize("device_kernel", EXPECTED_KERNELS)
def test_choose_returns_a_fused_kernel_wherever_one_applies(device_kernel):
    settings = ModelSettings(attention=device_kernel, precision="bfloat16")
    chosen = {
        name: kernels.choose(create_problem(case, "bfloat16"), settings)
        for name, case in CASES.items()
    }
    assert chosen == EXPECTED_KERNELS[device_kernel]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_kernel_choice_does_not_depend_on_the_array_library(convert):
    problem = create_problem(CASES["causal"], "bfloat16")
    settings = ModelSettings(attention="mosaic", precision="bfloat16")
    for packed, expected in ((True, "cudnn"), (False, "mosaic")):
        visibility = Visibility.among(Places(convert(np.arange(128)[None])), True, packed)
        problem = kernels.Problem(problem.q, problem.k, problem.v, visibility)
        assert kernels.choose(problem, settings) == expected


@pytest.mark.parametrize(
    ("kernel", "name"),
    [(k, name) for k in ("cudnn", "splash") for name in CASES if EXPECTED_KERNELS[k][name] == k],
)
def test_library_kernel_matches_dense_attention(without_accelerators, kernel, name):
    problem = create_problem(CASES[name], "float32")
    assert measure_error(kernels.FUSED_KERNELS[kernel], problem) < 1e-5


@pytest.mark.parametrize("name", ["all rules", slow("documents"), slow("window"), slow("ranks")])
def test_mosaic_kernel_matches_dense_attention_without_data_races(name):
    problem = create_problem(create_cases(70)[name], "bfloat16", key_head_count=1)
    with mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams(detect_races=True)):
        assert measure_error(kernels.FUSED_KERNELS["mosaic"], problem) < 0.015


@given(
    case=st.builds(
        AttentionCase,
        query_count=st.just(21),
        key_count=st.just(30),
        causal=st.booleans(),
        window=st.none() | st.integers(1, 30),
        has_documents=st.booleans(),
        has_ranks=st.booleans(),
    ),
    seed=st.integers(0, 2**32),
)
def test_block_ranges_skip_only_masked_pairs_and_unmask_only_visible_ones(case, seed):
    visibility = create_visibility(case, np.random.default_rng(seed))
    mask = np.broadcast_to(visibility.mask(), (2, 21, 30))
    mask = np.pad(mask, [(0, 0), (0, 3), (0, 2)])
    bounds = block_mask.create_bounds(visibility, row_count=2, alignment=4)
    assert (np.all(bounds.queries[..., None] >= bounds.keys[:, :, None], axis=1) == mask).all()

    blocks = mask.reshape(2, 6, 4, 8, 4)
    ranges = np.asarray(block_mask.compute_block_ranges(*block_mask.classify_blocks(bounds, 4)))
    start, stop, unmasked_start, unmasked_stop = np.moveaxis(ranges[..., None], 2, 0)
    indices = np.arange(8)
    assert (start < stop).all()
    assert not blocks.any(axis=(2, 4))[(indices < start) | (indices >= stop)].any()
    assert blocks.all(axis=(2, 4))[(indices >= unmasked_start) & (indices < unmasked_stop)].all()


def test_visited_blocks_grow_linearly_with_the_length_of_packed_documents():
    def count_blocks(length):
        places = Places(np.arange(length)[None] % 200, 1 + np.arange(length)[None] // 200)
        visibility = Visibility.among(places, causal=True, packed=True).simplify_positions()
        classes = block_mask.classify_blocks(block_mask.create_bounds(visibility, 1, 64), 64)
        ranges = block_mask.compute_block_ranges(*classes)
        return int(np.sum(ranges[..., 1] - ranges[..., 0]))

    assert count_blocks(16_000) == 10 * count_blocks(1600)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.has_bias])
def test_blocks_of_queries_change_nothing(name):
    blockwise = functools.partial(kernels.blockwise, kernel=kernels.dense, block_size=7)
    assert measure_error(blockwise, create_problem(create_cases(48)[name], "float32")) < 1e-5


def test_validation_rejects_a_wrong_gradient_and_caches_only_success(monkeypatch, tmp_path):
    def drop_key_gradient(problem):
        keys = jax.lax.stop_gradient(problem.k)
        return kernels.dense(kernels.Problem(problem.q, keys, problem.v, problem.visibility))

    monkeypatch.setenv("PRETRAX_CACHE", str(tmp_path))
    blueprint, _ = build("modern", model__precision="bfloat16", model__attention="cudnn")
    monkeypatch.setitem(kernels.FUSED_KERNELS, "cudnn", drop_key_gradient)
    for _ in range(2):
        with pytest.raises(PretraxError, match=r"cudnn .* differs .* model\.attention=xla"):
            kernel_validation.validate_kernels(blueprint)

    monkeypatch.setitem(kernels.FUSED_KERNELS, "cudnn", kernels.dense)
    kernel_validation.validate_kernels(blueprint)
    monkeypatch.setitem(kernels.FUSED_KERNELS, "cudnn", drop_key_gradient)
    kernel_validation.validate_kernels(blueprint)

    monkeypatch.setattr(kernel_validation, "_describe_environment", lambda: ["another device"])
    with pytest.raises(PretraxError, match="differs"):
        kernel_validation.validate_kernels(blueprint)


def gradients(preset, **settings):
    blueprint, weights = build(preset, model__dropout=0.2, **settings)
    batch = prepare(blueprint.objective, random_batches(blueprint.objective, 2).at(0))
    run = jax.jit(lambda: losses.gradients(blueprint, weights, batch, jax.random.key(0), 1))
    return run()


@pytest.mark.parametrize("preset", [p if p == "xlnet" else slow(p) for p in PAPERS])
def test_saving_memory_changes_no_gradient_or_dropout_sample(monkeypatch, preset):
    plain = gradients(preset)
    monkeypatch.setattr(kernels, "LONG_ROW", 8)
    monkeypatch.setattr(kernels, "QUERY_BLOCK", 5)
    policy = "all" if PAPERS.index(preset) % 2 else "cheap"
    assert_trees_close(
        gradients(preset, model__rematerialize=policy, model__logits_at_once=128), plain, 2e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["xlnet", "transformer_xl", "electra", "t5"])
def test_bfloat16_step_on_the_mosaic_kernel_matches_dense_float32(preset):
    def compute_gradient(**settings):
        # With so few tokens, one ReLU input that rounds across zero would dominate the error.
        settings |= {"model__dropout": 0.1, "model__activation": "gelu"}
        blueprint, weights = build(preset, 37, **settings)
        weights = jax.tree.map(lambda weight: weight / 2, weights)
        batch = prepare(blueprint.objective, random_batches(blueprint.objective, 2).at(0))
        run = jax.jit(lambda w: losses.gradients(blueprint, w, batch, jax.random.key(0), 1)[0])
        return jax.device_get(run(weights))

    expected = compute_gradient(model__attention="dense")
    with mosaic_gpu.force_gpu_interpret_mode():
        actual = compute_gradient(model__attention="mosaic", model__precision="bfloat16")
    noise = 1e-4 * optax.tree.norm(expected)  # a key's bias has no gradient but for rounding
    for name, exact in expected.items():
        assert np.linalg.norm(actual[name] - exact) < 0.1 * np.linalg.norm(exact) + noise, name


@pytest.mark.parametrize("key_head_count", [1, 2, 3])
def test_sharded_kernel_matches_dense_attention(without_accelerators, key_head_count):
    problem = create_problem(
        create_cases(8)["relative scores"]._replace(group_size=2), "float32", key_head_count
    )
    with jax.set_mesh(MeshShape(data=2, tensor=2).build()):
        assert measure_error(kernels.FUSED_KERNELS["cudnn"], problem) < 1e-5


def working_memory(**overrides):
    small = {"model.layers": 1, "model.width": 32, "train.batch_size": 1, "mesh.data": 1}
    small |= {"data.vocab_size": 300, "optimizer.name": "adamw", "model.rematerialize": "none"}
    stepper = plan_without_text(checked(pretrax.get_config("modern", small | overrides))).stepper()
    return stepper.traced().lower().compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("objective", ["clm", "mlm"])
def test_memory_grows_linearly_with_the_length(objective):
    short, long = (
        working_memory(**{"objective.name": objective, "data.length": n}) for n in (2048, 16_384)
    )
    assert 6 < long / short < 10


def test_the_loss_never_holds_all_the_logits():
    logits = 4 * 4096 * 2**16
    assert working_memory(**{"data.length": 4096, "data.vocab_size": 2**16}) < logits / 3
