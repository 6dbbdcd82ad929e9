"""An objective that breaks its contract is refused before it trains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import random_run, slow, train

import pretrax
from pretrax.api import checked
from pretrax.models import Places, Visibility
from pretrax.training import losses
from pretrax.training.contract import check_contract
from pretrax.training.inputs import Inputs
from pretrax.training.planning import Plan
from pretrax.training.stored import StoredRun

pytestmark = pytest.mark.integration

HEADER = """
import jax
import jax.numpy as jnp
from flax import nnx
from pretrax.models import Backbone, Places, Visibility
from pretrax.objectives import Outcome
from pretrax.objectives.clm import CausalLM

class Mine(CausalLM):
"""
LOSS = """
    def loss(self, network, batch, carry, context):
        states = network.backbone(batch.inputs, self.visibility(batch), context).states
        pooled = states.mean(1)
        sums = network.token_loss(states, batch.targets)[0]
        return Outcome({{"tokens": {}}})
"""
IN_BATCH_NEGATIVES = LOSS.format("-jnp.diag(jax.nn.log_softmax(pooled @ pooled.T))")


def write_objective(directory, body):
    (directory / "mine.py").write_text(HEADER + body)
    return str(directory / "mine.py")


def run_check(corpus, name, preset="modern", **settings):
    config = checked(pretrax.get_config(preset, corpus | {"objective.name": name} | settings))
    inputs = Inputs(config)
    check_contract(Plan(config, inputs.vocabulary), inputs)


def test_in_batch_negatives_are_refused_before_anything_is_written(tmp_path, corpus):
    name = write_objective(tmp_path, IN_BATCH_NEGATIVES)
    with pytest.raises(pretrax.PretraxError, match="depends on the other sequences"):
        train(tmp_path / "run", corpus, objective__name=name, train__microbatches=4)
    assert not (tmp_path / "run").exists()
    run_check(corpus, name, **{"train.microbatches": 1})


def test_a_loss_that_needs_a_large_batch_runs_only_in_one_microbatch(tmp_path, corpus):
    name = write_objective(tmp_path, LOSS.format("jax.lax.top_k(pooled @ pooled.T, 6)[0].sum(1)"))
    run_check(corpus, name, **{"train.batch_size": 8, "train.microbatches": 1})
    with pytest.raises(pretrax.PretraxError, match="depends on the other sequences"):
        run_check(corpus, name, **{"train.batch_size": 8})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (LOSS.format("sums / len(sums)"), "depends on the other sequences"),
        slow(
            LOSS.format("sums.at[0].add(0.01 * pooled[1:, 0].sum())"),
            "depends on the other sequences",
        ),
        slow(
            LOSS.format("sums * jax.random.uniform(jax.random.key(0), sums.shape)"),
            "depends on the other sequences",
        ),
        (
            "    def visibility(self, batch):\n"
            "        return Visibility.among(Places(batch.positions))",
            "attend to later tokens",
        ),
        (
            "    def visibility(self, batch):\n"
            "        return Visibility.among(Places(batch.positions[:, ::-1]), True, packed=True)",
            "Remove packed=True",
        ),
        ("    def term_weights(self):\n        return {'token': 2.0}", "Did you mean 'tokens'"),
    ],
    ids=["mean", "neighbour", "noise", "bidirectional", "unpacked", "term"],
)
def test_a_broken_contract_is_named(tmp_path, corpus, body, message):
    with pytest.raises(pretrax.PretraxError, match=message):
        run_check(corpus, write_objective(tmp_path, body))


@pytest.mark.parametrize(
    ("preset", "parent", "mesh"),
    [
        ("bert", "mlm.MaskedLM", {"mesh.data": 2, "mesh.fsdp": 2}),
        slow("switch", "span_corruption.SpanCorruption", {}),
        slow("xlnet", "plm.PermutationLM", {}),
        slow("electra", "rtd.ReplacedTokenDetection", {}),
        slow("transformer_xl", "memory_lm.MemoryLM", {}),
        slow("modern", "prefix_lm.PrefixLM", {}),
        slow("modern", "diffusion.MaskedDiffusion", {}),
    ],
)
def test_the_built_in_objectives_keep_the_contract(tmp_path, corpus, preset, parent, mesh):
    module = parent.partition(".")[0]
    file = tmp_path / "child.py"
    file.write_text(f"from pretrax.objectives import {module}\nclass Child({parent}):\n    pass")
    assert run_check(corpus, str(file), preset, **mesh, **{"model.dropout": 0.1}) is None


@pytest.mark.parametrize("field", ["documents", "ranks"])
@pytest.mark.parametrize("side", ["queries", "keys"])
def test_a_mask_rule_on_one_side_is_an_error(field, side):
    plain = Places.in_order(3)
    sides = {"queries": plain, "keys": plain}
    sides[side] = plain._replace(**{field: jnp.array([[1, 2, 3]])})
    with pytest.raises(pretrax.PretraxError, match=f"{field} on its {side} only"):
        Visibility(**sides)


TEACHER = """
    def heads(self, rngs):
        return super().heads(rngs) | {"teacher": Backbone(self.model, self.vocabulary.size, rngs)}

    def loss(self, network, batch, carry, context):
        student, teacher = (
            backbone(batch.inputs, self.visibility(batch), context).states
            for backbone in (network.backbone, network.heads["teacher"])
        )
        return Outcome({"tokens": jnp.square(student - jax.lax.stop_gradient(teacher)).sum((1, 2))})
"""


@pytest.mark.parametrize(("optimizer", "scan_layers"), [("adamw", True), slow("muon", False)])
def test_weight_decay_leaves_a_frozen_teacher_unchanged(tmp_path, corpus, optimizer, scan_layers):
    settings = {"optimizer.name": optimizer, "optimizer.weight_decay": 0.5}
    settings |= {
        "model.scan_layers": scan_layers,
        "objective.name": write_objective(tmp_path, TEACHER),
    }
    train(tmp_path / "run", corpus | settings)
    stored = StoredRun(tmp_path / "run")
    trained = stored.weights()[0]
    initial = jax.jit(stored.blueprint.initialize)(
        losses.key_for(np.uint32(0), losses.INITIALIZATION)
    )
    changed = {name for name in trained if not np.array_equal(trained[name], initial[name])}
    assert changed == {name for name in trained if name.startswith("backbone.")}
    assert any(name.startswith("heads.teacher.") for name in trained)


def test_a_users_backbone_is_not_replaced_by_the_standard_one(tmp_path, corpus):
    body = """
    def backbone(self, rngs):
        return Doubling(self.model, self.vocabulary.size, rngs)

class Doubling(Backbone):
    def __call__(self, *arguments, **options):
        encoded = super().__call__(*arguments, **options)
        return encoded._replace(states=2 * encoded.states)
"""
    source = random_run(
        tmp_path / "source", corpus, objective__name=write_objective(tmp_path, body)
    )
    config = pretrax.get_config("modern", corpus | {"train.init_from": str(source)})
    with pytest.raises(pretrax.PretraxError, match="own module Doubling"):
        pretrax.train(config, tmp_path / "run")
