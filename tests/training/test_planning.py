import re

import jax
import pytest
from support import OBJECTIVES, PAPERS, prepare, random_batches, slow

import pretrax
from pretrax.api import checked
from pretrax.configs.loading import TRANSFORMERS
from pretrax.training import cross_compilation, losses
from pretrax.training.planning import plan_without_text

pytestmark = pytest.mark.integration


def plan_of(name, **overrides):
    return plan_without_text(checked(pretrax.get_config(name, {"mesh.data": 1} | overrides)))


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("gpt1:base", 116_534_784),
        ("gpt2:124m", 124_439_808),
        ("gpt2:1558m", 1_557_611_200),
        ("bert:base", 109_482_240),
        ("bert:large", 335_141_888),
        ("roberta:base", 124_055_040),
        ("llama:7b", 6_738_415_616 - 32_000 * 4096),  # less the untied head
        ("modernbert:base", pytest.approx(149e6, rel=0.005)),
        ("albert:base", 11_683_584),
        ("electra:small", 13_483_008),
        (
            "xlnet:base",
            116_718_336 - 768,
        ),  # Transformers counts the query vector; it is a head here
        ("transformer_xl:base", pytest.approx(41e6, rel=0.005)),
        ("transformer_xl:large", pytest.approx(277e6, rel=0.005)),
        ("transformer_xl:wt103", pytest.approx(151e6, rel=0.005)),
    ],
)
def test_parameter_counts_are_the_published_ones(name, published):
    assert plan_of(name).blueprint.parameters("backbone.") == published


def test_gpt3_is_planned_without_allocating_it():
    plan = pretrax.plan(pretrax.get_config("gpt3:175b", {"mesh.fsdp": 64, "mesh.tensor": 8}))
    assert plan["parameters"] == pytest.approx(174_600e6, rel=1e-4)  # the paper's Table D.1
    assert plan["flops"] == pytest.approx(3.14e23, rel=0.035)  # which leaves attention out
    assert plan["bytes_per_device"]["weights"] == pytest.approx(4 * 174.6e9 / 512, rel=0.1)
    assert sum(array.nbytes for array in jax.live_arrays()) < 2**30


def test_flops_on_a_worked_example():
    layers, width, length, vocabulary = 4, 128, 128, 4096
    products = layers * (12 * width**2 + 2 * length * width) + width * vocabulary
    assert plan_of("gpt2").flops_per_step == 6 * products * 16 * length


CASES = [("modern", {"objective.name": name}) for name in OBJECTIVES] + [(p, {}) for p in PAPERS]


@pytest.mark.parametrize(("preset", "overrides"), CASES, ids=[*OBJECTIVES, *PAPERS])
def test_flops_are_within_a_tenth_of_xlas_count(preset, overrides):
    plan = plan_of(preset, **overrides, **{"model.layers": 2, "train.batch_size": 2})
    objective, blueprint = plan.objective, plan.blueprint
    rows = random_batches(objective, 2).at(0)
    batch = jax.eval_shape(lambda: prepare(objective, rows))

    def loss(weights, batch):
        return losses.score(blueprint, weights, batch, jax.random.key(0), True)[0].loss(objective)

    analysis = jax.jit(jax.grad(loss)).lower(blueprint.abstract(), batch).cost_analysis()
    assert plan.flops_per_step == pytest.approx(analysis["flops"], rel=0.1)


@pytest.mark.parametrize(
    ("budget", "steps"), [({"train.tokens": "1e6"}, 488), ({"train.flops": 1e12}, 56)]
)
def test_a_budget_becomes_steps(budget, steps):
    assert plan_of("gpt2", **budget).steps() == steps


@pytest.mark.parametrize(
    ("rows", "length", "expected"),
    [(32, 128, 4), (7, 128, 1), (67, 128, 67), (4, 2048, 4), (2, 64, 1)],
)
def test_microbatches_fit_a_cpus_cache(rows, length, expected):
    assert (
        plan_of("modern", **{"train.batch_size": rows, "data.length": length}).microbatches
        == expected
    )


def test_the_rate_follows_its_rule_unless_it_is_given():
    assert plan_of("modern").rate(300) == 0.013
    assert plan_of("modern", **{"model.width": 512, "train.batch_size": 256}).rate(1200) == 0.0065
    assert plan_of("modern", **{"optimizer.lr": 0.5}).rate(1200) == 0.5


def planned(name, device, devices=None, **overrides):
    overrides["model.scan_layers"] = True  # one layer is traced much faster than all of them
    return pretrax.plan(pretrax.get_config(name, overrides), device=device, devices=devices)


def test_a_plan_takes_the_least_sharding_and_recomputing_that_fit():
    small, large = (planned(name, "h100", 16) for name in ("gpt2:124m", "llama:7b"))
    assert (small["mesh"]["fsdp"], small["rematerialize"], small["attention"]) == (
        1,
        "none",
        ["cudnn"],
    )
    # 6.7 billion parameters of 16 bytes are 100 GiB, and half of what JAX takes of an H100 is 30.
    assert large["mesh"] == {"data": 4, "fsdp": 4, "tensor": 1}
    assert small["fits"] and large["fits"]
    assert not planned(
        "llama:7b",
        "h100",
        16,
        **{
            "train.microbatches": large["microbatches"] // 2,
            "model.rematerialize": large["rematerialize"],
        },
    )["fits"]


@pytest.mark.parametrize(
    ("name", "devices", "overrides"),
    [
        ("llama:7b", 1, {}),
        ("gpt2:124m", 1, {"train.microbatches": 1, "model.rematerialize": "none"}),
        ("gpt3:13b", 8, {"mesh.data": 8}),
    ],
)
def test_following_the_advice_makes_a_run_fit(name, devices, overrides):
    plan = planned(name, "h100", devices, **overrides)
    assert not plan["fits"]
    changes = dict(re.findall(r"([a-z]+\.[a-z]+)=(\w+)", plan["advice"]))
    devices = int(more[1]) if (more := re.match(r"Use (\d+) devices", plan["advice"])) else devices
    assert changes and planned(name, "h100", devices, **overrides | changes)["fits"]


def test_all_the_experts_of_a_layer_are_gathered_at_once():
    plan = plan_of("switch", **{"mesh.fsdp": 2, "model.experts": 32})
    assert plan.summary()["bytes_per_device"]["gathered"] == 2 * 4 * (32 * 128 * 512)


MEMORY_CASES = [
    *((preset, {}) for preset in ("modern", "xlnet")),
    *(slow(preset, {}) for preset in PAPERS if preset != "xlnet"),
    *(slow(preset, {}) for preset in ("transformer", "t5", "switch")),
    ("gpt2", {"model.layers": 8, "model.rematerialize": "all"}),
    ("gpt2", {"data.length": 1024, "train.batch_size": 2}),
    ("modern", {"mesh.fsdp": 2, "mesh.tensor": 2, "train.batch_size": 32, "train.microbatches": 2}),
]


@pytest.mark.parametrize(("preset", "overrides"), MEMORY_CASES, ids=str)
def test_memory_is_within_a_fifth_of_xlas_analysis(preset, overrides):
    plan = plan_of(preset, **{"model.layers": 2, "train.microbatches": 1} | overrides)
    xla = plan.stepper().compile_step().memory_analysis()
    total = xla.argument_size_in_bytes + xla.output_size_in_bytes - xla.alias_size_in_bytes
    estimate = plan.summary()["bytes_per_device"]["total"]
    assert estimate == pytest.approx(total + xla.temp_size_in_bytes, rel=0.2)


@pytest.mark.parametrize("preset", TRANSFORMERS)
def test_every_size_of_every_preset_is_valid_and_tiny_is_the_default(preset):
    default = checked(preset)
    for size in getattr(pretrax.configs, preset).SIZES:
        assert (checked(f"{preset}:{size}") == default) == (size == "tiny")
    model = default.model
    assert (model.layers, model.width, model.heads, default.data.length) == (4, 128, 4, 128)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compile": True}, "Add --device h100"),
        ({"device": "h100", "dump_hlo": "step.txt"}, "Add --compile"),
        ({"device": "h100", "compile": True, "dump_hlo": "."}, "is a directory"),
        ({"device": "tpu-v5p", "compile": True}, "tpu-v5p. Give --device h100 or --device h200"),
        ({"device": "h100", "compile": True}, r"pip install 'pretrax\[compile\]'"),
    ],
)
def test_compiling_names_the_missing_option_or_package(monkeypatch, options, message):
    monkeypatch.setattr(cross_compilation, "REQUIRED_PACKAGES", ["uninstalled-package"])
    with pytest.raises(pretrax.PretraxError, match=message):
        pretrax.plan("modern", **options)
