"""The FLOPs that a budget charges, against the products in the step that XLA receives."""

import math
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from support import OBJECTIVES, PAPERS, RELATIVES, slow, small_config, toy_vocabulary

import pretrax
from pretrax.models import kernels
from pretrax.models.devices import Device
from pretrax.objectives.clm import CausalLM
from pretrax.training import costs
from pretrax.training.blueprint import Blueprint
from pretrax.training.flop_count import count_flops
from pretrax.training.planning import Plan


def create_plan(preset="modern", device=None, device_count=None, **settings):
    settings = {"mesh__data": 1, "train__batch_size": 4, "train__microbatches": 1} | settings
    return Plan(small_config(preset, **settings), toy_vocabulary(64), None, device, device_count)


def count_compiled_flops(plan):
    """Add up the dots in the compiled step's HLO, times the trip counts of their loops."""
    text = plan.stepper().compile_step().as_text()
    pattern = r"^(ENTRY )?(%\S+) .*\{\n((?:.*\n)*?)\}"
    computations = re.findall(pattern, text, re.MULTILINE)
    bodies = {name: body for _, name, body in computations}
    shapes = dict(re.findall(r"(%\S+) = \w+\[(.*?)\]", text))
    dot_pattern = r"(%\S+) = \S+ dot\((%\S+),.*lhs_contracting_dims=\{(.*?)\}"

    def parse_integers(text):
        return [int(number) for number in re.findall(r"\d+", text)]

    def count_line(line):
        if dot := re.search(dot_pattern, line):
            output, left, contracted = map(parse_integers, (shapes[dot[1]], shapes[dot[2]], dot[3]))
            return 2 * math.prod(output) * math.prod(left[axis] for axis in contracted)
        trip_count = re.search(r'known_trip_count":\{"n":"(\d+)', line)
        callees = re.findall(r"(?:body|calls|to_apply)=(%[\w.-]+)", line)
        return int(trip_count[1] if trip_count else 1) * sum(map(count_computation, callees))

    def count_computation(name):
        return sum(map(count_line, bodies[name].splitlines()))

    return count_computation(next(name for is_entry, name, _ in computations if is_entry))


QUICK_CASES = [("modern", {"model__experts": 4, "model__layers": 1})]
SLOW_CASES = [("modern", {"objective__name": name}) for name in OBJECTIVES + RELATIVES]
SLOW_CASES += [("bert", {"model__scan_layers": True, "train__microbatches": 2})]
SLOW_CASES += [(preset, {}) for preset in (*PAPERS, "switch", "albert", "elmo")]


@pytest.mark.parametrize(
    ("preset", "settings"), QUICK_CASES + [slow(*case) for case in SLOW_CASES], ids=str
)
def test_model_and_optimizer_flops_add_up_to_the_compiled_steps(preset, settings):
    plan = create_plan(preset, **settings)
    step_costs = plan.count_costs(1)
    executed_model_flops = count_compiled_flops(plan) - step_costs["optimizer_flops"]
    assert step_costs["flops"] == pytest.approx(executed_model_flops, rel=0.005)


def test_the_last_layer_of_mlm_counts_at_its_targets_only():
    width, length, target_count, vocabulary_size = 16, 16, 2, 64
    keys_and_values = 2 * width**2
    per_query = 10 * width**2 + 2 * length * width
    multiply_adds = (
        2 * length * keys_and_values
        + (length + target_count) * per_query
        + target_count * width * vocabulary_size
    )
    assert create_plan(objective__name="mlm").flops_per_step == 6 * 4 * multiply_adds


def test_no_device_mesh_or_memory_setting_changes_the_count():
    expected = create_plan(objective__name="mlm").count_costs(7)
    sharded = create_plan(
        device=Device.named("h100"),
        device_count=2,
        objective__name="mlm",
        mesh__fsdp=2,
        train__microbatches=2,
        model__rematerialize="all",
        model__logits_at_once=64,
    )
    assert sharded.count_costs(7) == expected


def test_keys_outside_a_window_do_not_count_in_a_long_sequence():
    length, window, width = 2048, 64, 16
    settings = {"data__length": length, "model__layers": 1}
    full = create_plan(**settings).flops_per_step
    windowed = create_plan(**settings, model__windows=window).flops_per_step
    skipped_key_count = length - (kernels.QUERY_BLOCK + window - 1)
    assert full - windowed == 6 * 4 * length * 2 * skipped_key_count * width


def count_gradient_flops(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    gradient = jax.value_and_grad(lambda arrays: function(*arrays).sum())
    return count_flops(jax.make_jaxpr(gradient)(arguments).jaxpr)


@pytest.mark.parametrize(("stride", "group_count"), [(1, 1), (2, 1), (1, 8)])
def test_a_convolution_counts_in_both_passes(stride, group_count):
    def convolve(x, kernel):
        return jax.lax.conv_general_dilated(
            x, kernel, [stride], "SAME", feature_group_count=group_count
        )

    input_feature_count = 8 // group_count
    forward_flops = 2 * 2 * (32 // stride) * 16 * input_feature_count * 3
    count = count_gradient_flops(convolve, (2, 8, 32), (16, input_feature_count, 3))
    assert count == (3 * forward_flops, True)


def test_a_ragged_product_counts_each_row_once():
    def multiply(x, kernels):
        return jax.lax.ragged_dot(x, kernels, jnp.array([4, 2, 4]))

    assert count_gradient_flops(multiply, (10, 5), (3, 5, 7)).flops == 3 * 2 * 10 * 5 * 7


def test_recomputation_does_not_count():
    checkpointed = jax.checkpoint(lambda x, kernel: jnp.tanh(x @ kernel))
    assert count_gradient_flops(checkpointed, (10, 5), (5, 7)).flops == 3 * 2 * 10 * 5 * 7


def create_variant(plan, compute_extra):
    """Return the blueprint of a causal LM whose loss also calls `compute_extra`."""

    class Variant(CausalLM):
        def loss(self, network, batch, carry, context):
            outcome = super().loss(network, batch, carry, context)
            table = jax.lax.stop_gradient(network.backbone.embeddings.tokens[...])
            return outcome._replace(carry=compute_extra(table))

    objective = plan.objective
    return Blueprint(
        Variant(objective.settings, objective.model, objective.vocabulary, objective.length)
    )


def test_a_product_counts_only_if_the_step_uses_its_result():
    plan = create_plan(model__layers=1)
    carried = create_variant(plan, lambda table: table.T @ table)
    discarded = create_variant(plan, lambda table: (table.T @ table, None)[1])
    counts = [
        costs.count_step_flops(each, plan.config.optimizer, 4) for each in (carried, discarded)
    ]
    assert [count.model - plan.flops_per_step for count in counts] == [2 * 16 * 64 * 16, 0]


def test_muon_is_not_charged_for_a_matrix_without_a_gradient():
    expected = create_plan(model__layers=1).count_costs(1)
    assert create_plan(model__layers=1, model__pooler=True).count_costs(1) == expected


def test_a_flops_budget_is_refused_if_the_data_decides_the_count():
    def iterate(table):
        return jax.lax.while_loop(lambda x: x.sum() < 1, lambda x: x @ x, table[:16])

    plan = create_plan(model__layers=1)
    plan.blueprint = create_variant(plan, iterate)
    assert plan.steps() == 1000
    plan.config = replace(plan.config, train=plan.config.train.replace(flops=1e9))
    with pytest.raises(pretrax.PretraxError, match=r"while loop.*train.tokens"):
        plan.steps()
