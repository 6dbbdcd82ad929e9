"""Inference on eight simulated devices, against one device."""

import math
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_trees_close, build, slow, write_stories
from toy_tasks import SUBJECTS, THINGS, VERBS, write_task

import pretrax
from pretrax import PretraxError
from pretrax.evaluation import beam_search, decoding, denoising, likelihood, parallelism, reader
from pretrax.exchange import verification
from pretrax.models import Cache
from pretrax.models.devices import Device
from pretrax.training.checkpoints import Checkpoints
from pretrax.training.mesh import MeshShape
from pretrax.training.stored import StoredRun, get_weight_sharding
from pretrax.training.warm_start import warm_start

pytestmark = pytest.mark.integration

# 37 rows are more than one device's batch, and no device count here divides them.
TEXTS = [f"{s} {v} {t}." for s in SUBJECTS for v in VERBS for t in THINGS][:37]
REPLICATED = MeshShape(data=8)
TENSOR_PARALLEL = MeshShape(data=4, tensor=2)
FULLY_SHARDED = MeshShape(data=1, fsdp=2, tensor=4)


def set_device_memory(monkeypatch, byte_count):
    device = Device.here()._replace(memory=byte_count)
    monkeypatch.setattr(Device, "here", lambda: device)


def count_device_bytes(arrays):
    """Return the bytes that the fullest device holds, from the buffers of `arrays`."""
    byte_counts = dict.fromkeys(jax.devices(), 0)
    for array in jax.tree.leaves(arrays):
        for shard in array.addressable_shards:
            byte_counts[shard.device] += shard.data.nbytes
    return max(byte_counts.values())


def record_results(monkeypatch, owner, function_name):
    """Return a list that receives the result of each call of `owner.function_name`."""
    function = getattr(owner, function_name)
    results = []

    def call_and_record(*arguments):
        results.append(function(*arguments))
        return results[-1]

    monkeypatch.setattr(owner, function_name, call_and_record)
    return results


def assert_rows_are_split(outputs, shape):
    array = jax.tree.leaves(outputs)[0]
    assert len(array.addressable_shards) == shape.size
    assert len(array.addressable_shards[0].data) == len(array) // (shape.data * shape.fsdp)


def assert_products_are_float32(stablehlo):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", stablehlo)
    assert products
    assert [line for line in products if line.count("HIGHEST") != 2] == []


@pytest.fixture
def load_on_mesh(monkeypatch, tmp_path):
    """Load a run on one device and on a mesh, then check the precision of all that was compiled."""

    def load_models(run, shape):
        single = pretrax.load(run, devices=1, batch_tokens=128)
        monkeypatch.setattr(parallelism, "choose_mesh_shape", lambda *arguments: shape)
        return single, pretrax.load(run, devices=shape.size, batch_tokens=128)

    previous = jax.config.values["jax_dump_ir_to"]
    jax.config.update("jax_dump_ir_to", str(tmp_path / "stablehlo"))
    yield load_models
    jax.config.update("jax_dump_ir_to", previous)
    modules = (tmp_path / "stablehlo").glob("*.mlir")
    assert_products_are_float32("".join(module.read_text() for module in modules))


@pytest.mark.parametrize(
    ("preset", "shape"),
    [
        ("electra", FULLY_SHARDED),
        slow("modern", REPLICATED),
        slow("xlnet", MeshShape(data=3, tensor=2)),
        slow("t5", TENSOR_PARALLEL),
        slow("switch", TENSOR_PARALLEL),
        slow("elmo", FULLY_SHARDED),
    ],
)
def test_scores_and_embeddings_match_one_device(run_of, load_on_mesh, monkeypatch, preset, shape):
    single, parallel = load_on_mesh(run_of(preset), shape)
    outputs = record_results(monkeypatch, reader, "_apply")
    np.testing.assert_allclose(parallel.score(TEXTS), single.score(TEXTS), rtol=1e-4)
    assert_rows_are_split(outputs[0], shape)
    np.testing.assert_allclose(parallel.embed(TEXTS), single.embed(TEXTS), atol=1e-4)


@pytest.mark.parametrize("shape", [MeshShape(data=3), slow(FULLY_SHARDED)])
def test_logits_match_one_device(run_of, load_on_mesh, shape):
    single, parallel = load_on_mesh(run_of("bert"), shape)
    ids = np.random.default_rng(0).integers(6, 60, (11, 16))
    real = np.arange(16) < np.arange(5, 16)[:, None]
    logits = parallel.logits(ids, real)
    assert logits.sharding.num_devices == shape.size
    np.testing.assert_allclose(logits, single.logits(ids, real), atol=1e-4)


@pytest.mark.slow
def test_fill_mask_matches_one_device(run_of, load_on_mesh):
    single, parallel = load_on_mesh(run_of("electra"), FULLY_SHARDED)
    [expected] = single.fill_mask("The cat [MASK] a lantern.")
    [actual] = parallel.fill_mask("The cat [MASK] a lantern.")
    for candidate in expected:
        candidate["probability"] = pytest.approx(candidate["probability"], rel=1e-4)
    assert actual == expected


@pytest.mark.parametrize(
    ("preset", "shape", "temperature"),
    [
        ("modern", TENSOR_PARALLEL, 0.8),
        slow("speedrun", MeshShape(data=3), 0.8),
        slow("gpt3", FULLY_SHARDED, 0),
    ],
)
def test_generated_tokens_match_one_device(
    run_of, load_on_mesh, monkeypatch, preset, shape, temperature
):
    single, parallel = load_on_mesh(run_of(preset), shape)
    outputs = record_results(monkeypatch, decoding, "_decode")
    monkeypatch.setattr(decoding, "MOST_ROWS", 4)
    options = {"tokens": 6, "temperature": temperature, "top_p": 0.9, "seed": 3}
    prompts = [*SUBJECTS, *VERBS, *THINGS]
    assert parallel.generate(prompts, **options) == single.generate(prompts, **options)
    assert_rows_are_split(outputs[0], shape)


@pytest.mark.parametrize("shape", [REPLICATED, slow(FULLY_SHARDED)])
def test_diffusion_samples_match_one_device(run_of, load_on_mesh, monkeypatch, shape):
    single, parallel = load_on_mesh(run_of(objective__name="diffusion"), shape)
    outputs = record_results(monkeypatch, denoising, "_denoise")
    monkeypatch.setattr(denoising, "MOST_ROWS", 4)
    prompts = [*SUBJECTS, *VERBS, *THINGS]
    assert parallel.generate(prompts, 5, at_once=2) == single.generate(prompts, 5, at_once=2)
    assert_rows_are_split(outputs[0], shape)


@pytest.mark.parametrize("shape", [TENSOR_PARALLEL, slow(REPLICATED), slow(FULLY_SHARDED)])
def test_beam_search_matches_one_device(run_of, load_on_mesh, monkeypatch, shape):
    single, parallel = load_on_mesh(run_of("t5", model__layers=1), shape)
    outputs = record_results(monkeypatch, beam_search, "_search")
    options = {"beams": 2, "tokens": 5}
    assert parallel.translate(TEXTS, **options) == single.translate(TEXTS, **options)
    assert_rows_are_split(outputs[0], shape)


@pytest.mark.parametrize("shape", [REPLICATED, slow(FULLY_SHARDED)])
def test_likelihood_with_memory_and_its_interval_match_one_device(
    run_of, load_on_mesh, monkeypatch, tmp_path, shape
):
    single, parallel = load_on_mesh(run_of("transformer_xl"), shape)
    outputs = record_results(monkeypatch, likelihood, "_segment")
    # Below 20 documents, the bootstrap resamples rows, so their order matters.
    text = write_stories(tmp_path / "text.jsonl", documents=13, seed=2)
    actual, _ = pretrax.evaluate(parallel, "likelihood", text=text)
    expected, _ = pretrax.evaluate(single, "likelihood", text=text)
    assert actual["details"]["memory"]
    for name in ("value", "low", "high", "count"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-4)
    assert_rows_are_split(outputs[0], shape)


def test_a_model_larger_than_one_device_is_never_whole_on_one(run_of, monkeypatch, tmp_path):
    run = run_of()
    single = pretrax.load(run, devices=1)
    model_bytes = count_device_bytes(single.weights)
    set_device_memory(monkeypatch, model_bytes * 0.6)
    restored = record_results(monkeypatch, Checkpoints, "restore")

    model = pretrax.load(run)
    untrained = model.untrained()
    for weights in (restored[0][0], model.weights, model.decoder.weights, untrained.weights):
        assert count_device_bytes(weights) <= model_bytes * 0.2
    assert_trees_close(model.weights, single.weights, 0)
    assert_trees_close(untrained.weights, single.untrained().weights, 1e-6)

    converted = record_results(monkeypatch, verification, "move_to_device")
    with jax.default_device(jax.devices()[1]):  # stands for an accelerator
        pretrax.export(run, tmp_path / "exported")
    assert {weight.device for weight in converted[0].values()} == {jax.devices("cpu")[0]}
    assert {type(weight) for weight in restored[1][0]["weights"].values()} == {np.ndarray}


def test_generation_takes_fewer_rows_if_their_kv_caches_do_not_fit(run_of, monkeypatch):
    model = pretrax.load(run_of(), devices=1)
    cache = jax.eval_shape(lambda: Cache.empty(model.objective.model, 1, 16 + 16))
    row_bytes = model.objective.model.layers * 4 * (cache.keys.size + cache.values.size)
    set_device_memory(monkeypatch, 2 * count_device_bytes(model.weights) + 2 * 3 * row_bytes)
    outputs = record_results(monkeypatch, decoding, "_decode")
    model.generate(SUBJECTS, tokens=2)
    assert [len(output) for output in outputs] == [2, 2]


def test_a_small_batch_runs_on_one_replica_without_a_copy(run_of):
    model = pretrax.load(run_of())
    layout = parallelism.choose_batch_layout(model.weights, row_count=3, max_rows_per_device=4)
    assert (layout.mesh, layout.row_count) == (None, 4)
    for name, weight in model.weights.items():
        assert weight.sharding.num_devices == 8
        first_replica = weight.addressable_data(0)
        assert layout.weights[name].unsafe_buffer_pointer() == first_replica.unsafe_buffer_pointer()


@pytest.fixture(scope="module")
def blueprint():
    return build(vocabulary=64, model__width=32)[0]


@given(device_count=st.integers(1, 16), memory_in_models=st.floats(0.05, 8))
def test_weights_are_sharded_only_if_replicas_do_not_fit(blueprint, device_count, memory_in_models):
    device_bytes = memory_in_models * 4 * blueprint.parameters()
    shape = parallelism.choose_mesh_shape(blueprint, device_count, device_bytes)
    assert math.prod(shape) == device_count
    if memory_in_models > 3.01:
        assert shape == MeshShape(data=device_count)
    if memory_in_models < 2.99 and device_count % 2 == 0:
        assert shape.fsdp * shape.tensor > 1


@pytest.mark.parametrize("devices", [0, 9, 1.5, "all"])
def test_an_invalid_device_count_is_refused(run_of, devices):
    with pytest.raises(PretraxError, match=f"devices={devices!r} is not an integer from 1 to 8"):
        pretrax.load(run_of(), devices=devices)


def test_a_warm_start_restores_into_the_training_mesh(run_of, monkeypatch):
    source = StoredRun(run_of("electra", objective__embedding_sharing="disentangled"))
    stored, _ = source.weights()
    mesh = MeshShape(fsdp=8).build()
    targets = {
        name: jax.ShapeDtypeStruct(spec.shape, "float32", sharding=get_weight_sharding(spec, mesh))
        for name, spec in source.blueprint.specs.items()
        if name.startswith("backbone.")
    }
    restored = record_results(monkeypatch, Checkpoints, "restore")
    loaded = warm_start(source, targets)

    model_bytes = sum(weight.nbytes for weight in stored.values())
    assert count_device_bytes(restored[0][0]) < model_bytes / 4
    assert all(loaded[name].sharding == target.sharding for name, target in targets.items())
    table = "backbone.embeddings.tokens"
    np.testing.assert_array_equal(loaded[table], stored[table] + stored["heads.token_difference"])


@pytest.mark.slow
def test_fine_tuning_shards_a_large_model_and_matches_one_device(run_of, monkeypatch, tmp_path):
    source = run_of("bert", model__layers=1)
    task = write_task(tmp_path / "task", "classification", rows=15)
    overrides = {"train.batch_size": 5, "optimizer.lr": 0.01}
    expected = pretrax.finetune(
        source, task, tmp_path / "single", overrides | {"mesh.data": 1}, epochs=1
    )
    model_bytes = count_device_bytes(pretrax.load(source, devices=1).weights)
    set_device_memory(monkeypatch, model_bytes * 5)
    restored = record_results(monkeypatch, Checkpoints, "restore")
    actual = pretrax.finetune(source, task, tmp_path / "sharded", overrides, epochs=1)

    initial, best = (parts for parts, _ in filter(None, restored))
    assert count_device_bytes(initial) < model_bytes * 0.7
    assert count_device_bytes(best) < model_bytes * 0.7
    for name in ("loss", "valid_loss"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-4)
    assert actual["test"] == expected["test"]


@pytest.mark.parametrize("preset", ["modern", slow("switch"), slow("xlnet"), slow("elmo")])
def test_the_products_of_a_bundle_are_float32(run_of, tmp_path, preset):
    pretrax.export(run_of(preset), tmp_path / "bundle", bundle=True)
    serialized = bytearray((tmp_path / "bundle" / "forward.stablehlo").read_bytes())
    assert_products_are_float32(jax.export.deserialize(serialized).mlir_module())
