"""Each objective's training loss and gradient, against Transformers' on the same batch."""

import jax
import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.numpy import load_file
from support import build, outcome_of, prepare, random_batches

from pretrax.exchange.encoders import ELECTRA
from pretrax.exchange.exporting import write_stock
from pretrax.exchange.matching import find_class
from pretrax.objectives import rtd
from pretrax.training import losses
from pretrax.training.blueprint import weights_of

IGNORED = -100


def tensor(array):
    return torch.from_numpy(np.array(array)).long()


def export(folder, objective, network, **options):
    folder.mkdir()
    match, arrays = find_class(objective, **options), jax.device_get(weights_of(network))
    write_stock(
        folder,
        match,
        objective,
        arrays,
        pooler=objective.task == "masked_pairs",
        verbatim={},
        token_ids={},
    )
    return getattr(hf, match.name).from_pretrained(folder).eval()


def ours(blueprint, weights, batch):
    """The loss, and the gradient as a network. These classes' tables only rearrange it."""
    key = jax.random.key(0)
    gradient, totals, _ = jax.jit(lambda w: losses.gradients(blueprint, w, batch, key, 1))(weights)
    return float(totals.loss(blueprint.objective)), blueprint.bind(gradient)


def assert_same_gradients(model, folder):
    expected = load_file(folder / "model.safetensors")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    assert max(np.abs(gradient).max() for gradient in expected.values()) > 1e-2
    for name, gradient in expected.items():
        np.testing.assert_allclose(
            parameters[name].grad, gradient, atol=1e-4, rtol=1e-4, err_msg=name
        )


def labels_of(targets, length):
    labels = np.full((len(targets.ids), length), IGNORED)
    ids = np.where(targets.weights > 0, targets.ids, IGNORED)
    np.put_along_axis(labels, np.asarray(targets.columns), ids, axis=1)
    return tensor(labels)


def compare(tmp_path, blueprint, weights, batch, their_loss):
    objective = blueprint.objective
    loss, gradient = ours(blueprint, weights, batch)
    model = export(tmp_path / "weights", objective, blueprint.bind(weights))
    export(tmp_path / "gradient", objective, gradient)
    theirs = their_loss(model)
    theirs.backward()
    assert theirs.item() == pytest.approx(loss, abs=1e-4)
    assert_same_gradients(model, tmp_path / "gradient")


def test_gpt2(tmp_path):
    blueprint, weights = build("gpt2", model__max_positions=17)
    rows = random_batches(blueprint.objective, 4).at(0)
    ids, padding = tensor(rows.tokens), tensor(rows.documents) == 0
    labels = ids.masked_fill(padding, IGNORED)
    compare(
        tmp_path,
        blueprint,
        weights,
        prepare(blueprint.objective, rows),
        lambda m: m(ids, labels=labels).loss,
    )


def paired(row):
    return {"attention_mask": tensor(row.documents != 0), "token_type_ids": tensor(row.segments)}


def test_bert(tmp_path):
    blueprint, weights = build("bert")
    rows = random_batches(blueprint.objective, 4).at(0)
    batch = prepare(blueprint.objective, rows)
    inputs = paired(rows) | {
        "input_ids": tensor(batch.examples.inputs),
        "labels": labels_of(batch.examples.targets, 16),
        "next_sentence_label": tensor(np.where(rows.label < 0, IGNORED, rows.label)),
    }
    compare(tmp_path, blueprint, weights, batch, lambda model: model(**inputs).loss)


def test_electra(tmp_path, monkeypatch):
    blueprint, weights = build("electra")
    objective, rows = blueprint.objective, random_batches(blueprint.objective, 4).at(0)
    batch = prepare(objective, rows)
    # Both sides get the same samples: every second one right, and the others token 9.
    targets, replace = batch.examples.targets, rtd.replace
    samples = np.where(np.arange(targets.ids.shape[1]) % 2, targets.ids, 9)
    monkeypatch.setattr(rtd, "replace", lambda tokens, chosen, _: replace(tokens, chosen, samples))
    corrupted, replaced = replace(rows.tokens, targets, samples)

    loss, gradient = ours(blueprint, weights, batch)
    models = []
    for name, network in (("weights", blueprint.bind(weights)), ("gradient", gradient)):
        models.append(export(tmp_path / f"{name}-d", objective, objective.downstream(network)))
        models.append(
            export(tmp_path / f"{name}-g", *objective.generator(network), families=(ELECTRA,))
        )
    discriminator, generator = models[:2]
    discriminator.electra.embeddings = generator.electra.embeddings
    proposed = generator(
        tensor(batch.examples.inputs), labels=labels_of(targets, 16), **paired(rows)
    )
    theirs = (
        proposed.loss
        + 50 * discriminator(tensor(corrupted), labels=tensor(replaced), **paired(rows)).loss
    )
    theirs.backward()
    assert theirs.item() == pytest.approx(loss, abs=1e-4)
    assert_same_gradients(discriminator, tmp_path / "gradient-d")
    assert_same_gradients(generator, tmp_path / "gradient-g")


def test_xlnet_with_two_streams_and_memory(tmp_path):
    blueprint, weights = build("xlnet", objective__both_directions=False)
    objective, batches = blueprint.objective, random_batches(blueprint.objective, 3)
    first, second = batches.at(0), batches.at(1)
    assert second.continues.all() and second.documents.all() and first.documents.all()
    batch = prepare(objective, second, carry=outcome_of(blueprint, weights, first).carry)

    def inputs(example):
        ranks, targets = np.asarray(example.ranks), example.targets
        ordered = ranks % 17 > 0  # targets and markers; the others are context
        hidden = (ranks[:, None, :] > ranks[:, :, None]) | (
            np.eye(16, dtype=bool) & ordered[:, None]
        )
        return {
            "input_ids": tensor(example.row.tokens),
            "token_type_ids": tensor(example.row.segments),
            "perm_mask": tensor(hidden).float(),
            "target_mapping": torch.eye(16)[tensor(targets.columns)],
            "labels": tensor(np.where(targets.weights > 0, targets.ids, IGNORED)),
        }

    def their_loss(model):
        model.transformer.mem_len, model.transformer.reuse_len = 6, 8
        memory = model(**inputs(prepare(objective, first).examples), use_mems=True).mems
        return model(**inputs(batch.examples), mems=memory, use_mems=True).loss

    compare(tmp_path, blueprint, weights, batch, their_loss)
