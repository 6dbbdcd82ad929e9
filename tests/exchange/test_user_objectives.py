"""A user's objective exports to a stock class only if it computes that class's function."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from support import card_code, slow, small_config, toy_vocabulary

import pretrax
from pretrax import PretraxError
from pretrax.exchange import matching
from pretrax.exchange.matching import export_note
from pretrax.models import Backbone, Dense
from pretrax.objectives.clm import CausalLM
from pretrax.objectives.mlm import MaskedLM
from pretrax.objectives.seq2seq import SequenceToSequence

GATED_SOURCE = """
import jax.numpy as jnp
from pretrax.models import Backbone, Weight
from pretrax.objectives.clm import CausalLM

class GatedBackbone(Backbone):
    def __init__(self, settings, vocabulary, rngs):
        super().__init__(settings, vocabulary, rngs)
        self.gate = Weight(jnp.zeros(settings.width), "bias")

    def __call__(self, *args, **kwargs):
        encoded = super().__call__(*args, **kwargs)
        return encoded._replace(states=encoded.states * (1 + self.gate[...]))

class Gated(CausalLM):
    def backbone(self, rngs):
        return GatedBackbone(self.model, self.vocabulary.size, rngs)
"""
TEACHER_SOURCE = """
from pretrax.objectives import Network
from pretrax.objectives.clm import CausalLM

class WithTeacher(CausalLM):
    task = None

    def heads(self, rngs):
        return super().heads(rngs) | {"teacher": self.backbone(rngs)}

    def downstream(self, network):
        return Network(network.heads["teacher"], {"tokens": network.heads["tokens"]})
"""


class WindowedBackbone(Backbone):
    def __call__(self, ids, visibility, *args, **kwargs):
        return super().__call__(ids, visibility.within(12), *args, **kwargs)


class WindowInBackbone(CausalLM):
    def backbone(self, rngs):
        return WindowedBackbone(self.model, self.vocabulary.size, rngs)


class WindowInLoss(CausalLM):
    def visibility(self, batch):
        return super().visibility(batch).within(12)


class ScaledLogits(CausalLM):
    def logits(self, network, states):
        return super().logits(network, states) * 0.99


class EquivalentLogits(CausalLM):
    def logits(self, network, states):
        return super().logits(network, 2 * states / 2)


class WithoutTokenHead(MaskedLM):
    task = None

    def heads(self, rngs):
        return {"own": Dense(self.model, self.model.width, 3, rngs)}

    def loss(self, network, batch, carry, context):
        return network.heads["own"](network.backbone(batch.inputs, batch.visibility(), context)[0])


class UndeclaredCausalLM(CausalLM):
    task = None


class UndeclaredMaskedLM(MaskedLM):
    task = None


class ScaledDecoder(SequenceToSequence):
    def decode(self, *args, **kwargs):
        return jnp.tanh(super().decode(*args, **kwargs))


def create_objective(kind, preset="modern"):
    built_in = small_config(preset, model__layers=1).build_objective(toy_vocabulary(32))
    settings = kind.__mro__[1].__annotations__["settings"]()
    return kind(settings, built_in.model, built_in.vocabulary, built_in.length)


@pytest.mark.parametrize(
    ("kind", "preset", "expected"),
    [
        (WindowInBackbone, "modern", "--bundle only.*backbone computes another function"),
        (WindowInLoss, "modern", "--bundle only.*loss uses an attention mask"),
        (ScaledLogits, "modern", "--bundle only.*head computes other logits"),
        (UndeclaredCausalLM, "modern", r"^Exports to NanoChatForCausalLM\.$"),
        slow(EquivalentLogits, "modern", r"^Exports to NanoChatForCausalLM\.$"),
        slow(UndeclaredMaskedLM, "modernbert", r"^Exports to ModernBertForMaskedLM\.$"),
        slow(WithoutTokenHead, "modernbert", "^Exports to ModernBertModel, with its heads"),
        slow(ScaledDecoder, "t5", "--bundle only.*other logits"),
    ],
)
def test_the_note_follows_from_what_the_code_computes(kind, preset, expected):
    assert re.search(expected, export_note(create_objective(kind, preset)))


def test_the_note_promises_no_class_for_a_model_too_large_to_compare(monkeypatch):
    monkeypatch.setattr(matching, "MAX_COST_FOR_NOTE", 0)
    assert "--bundle only" in export_note(create_objective(ScaledLogits))


def train_one_step(directory, corpus, source, **settings):
    (directory / "objective.py").write_text(source)
    overrides = {"objective.name": str(directory / "objective.py"), "train.steps": 1} | settings
    pretrax.train(pretrax.get_config("modern", corpus | overrides), directory / "run")
    return directory / "run"


def assert_bundle_matches(run, output_directory):
    pretrax.export(run, output_directory, bundle=True)
    exec(card_code(output_directory), scope := {})
    expected = pretrax.load(run).logits(scope["ids"], scope["real"])
    np.testing.assert_allclose(scope["logits"], expected, atol=1e-5)


def test_a_gate_that_is_still_zero_is_refused_and_has_a_bundle(tmp_path, corpus, capsys):
    run = train_one_step(tmp_path, corpus, GATED_SOURCE, **{"optimizer.lr": 1e-30})
    assert "--bundle only" in capsys.readouterr().err
    assert np.abs(pretrax.load(run).weights["backbone.gate"]).max() < 1e-20
    with pytest.raises(PretraxError, match="--bundle"):
        pretrax.export(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert_bundle_matches(run, tmp_path / "out")
    for path in (tmp_path / "out").iterdir():
        assert str(tmp_path).encode() not in path.read_bytes(), path.name


@pytest.mark.slow
def test_a_causal_objective_without_a_task_exports_its_downstream_network(tmp_path, corpus):
    run = train_one_step(tmp_path, corpus, TEACHER_SOURCE)
    assert pretrax.export(run, tmp_path / "out")["format"] == "NanoChatForCausalLM"
    pretrax.import_model(tmp_path / "out", tmp_path / "back")
    ids = np.arange(6, 22)[None]
    expected = pretrax.load(run).logits(ids)
    np.testing.assert_allclose(pretrax.load(tmp_path / "back").logits(ids), expected, atol=1e-5)
    assert_bundle_matches(run, tmp_path / "bundle")
