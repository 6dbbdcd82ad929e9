"""Runs and exports as a release wrote them. They must keep opening, so never write them again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import card_code, logged

import pretrax

FORMATS = sorted((Path(__file__).parents[1] / "stored").iterdir())


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return Path.cwd()


@pytest.mark.parametrize("run", ["pretrained", "fine-tuned"])
def test_a_stored_run_computes_what_it_did_and_exports(stored, run):
    expected = json.loads((stored / "expected.json").read_text())
    logits = pretrax.load(run).logits(expected["ids"])
    np.testing.assert_allclose(logits[0, :, :4], expected[run], atol=1e-5)
    assert pretrax.export(run, "out")["format"].startswith("BertFor")


def test_a_stored_export_and_a_stored_bundle_compute_what_they_did(stored):
    expected = json.loads((stored / "expected.json").read_text())
    pretrax.import_model("exported", "imported")
    logits = pretrax.load("imported").logits(expected["ids"])
    np.testing.assert_allclose(logits[0, :, :4], expected["pretrained"], atol=1e-5)

    exec(card_code(stored / "bundle"), card := {})
    length = len(expected["ids"][0])
    ids = np.pad(np.int32(expected["ids"]), [(0, 0), (0, card["ids"].shape[1] - length)])
    logits, _ = card["forward"].call(card["weights"], ids, ids != 0, 0 * ids)
    np.testing.assert_allclose(logits[0, :length, :4], expected["pretrained"], atol=1e-5)


def test_a_stored_run_goes_on_with_its_optimizer(stored, capsys):
    pretrax.train(pretrax.get_config("pretrained", {"train.steps": 4}), "pretrained", extend=True)
    assert "Resuming from step 3." in capsys.readouterr().err
    assert [record["step"] for record in logged(stored / "pretrained")] == [1, 2, 3, 4]


def test_a_run_from_before_muons_settings_keeps_the_muon_that_it_had(stored):
    optimizer = pretrax.get_config("pretrained").optimizer
    assert (optimizer.momentum, optimizer.muon_scale) == (0.95, "longer_side")


def test_a_stored_sweep_gives_its_scores_and_is_not_run_again(stored):
    expected = json.loads((stored / "expected.json").read_text())
    shutil.copytree("sweep", "bare", ignore=shutil.ignore_patterns("checkpoints"))
    comparison = pretrax.compare("bare")
    assert {y["name"]: y["scores"][0]["mean"] for y in comparison["yardsticks"]} == expected[
        "sweep"
    ]
    pretrax.sweep("objectives", "sweep", expected["sweep_overrides"])
    assert len(list(stored.glob("sweep/runs/*/*/result.json"))) == 1
