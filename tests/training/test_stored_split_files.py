"""A run of format 1 was trained on the test files of its directory, and must still resume."""

import json
import shutil
from pathlib import Path

import pytest

import pretrax
from pretrax.data.corpus import prepare
from pretrax.training.stored import StoredRun


def test_a_stored_run_that_trained_on_a_test_file_opens_and_resumes(tmp_path, monkeypatch, capsys):
    stored = Path(__file__).parents[1] / "stored" / "format-1"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    lines = Path("train.jsonl").read_text().splitlines(keepends=True)
    Path("corpus").mkdir()
    Path("corpus/a.jsonl").write_text("".join(lines[:-1]))
    Path("corpus/test.jsonl").write_text(lines[-1])
    config_file = Path("pretrained/config.json")
    config = json.loads(config_file.read_text())
    config["data"]["train"] = "corpus"
    config_file.write_text(json.dumps(config))

    run = StoredRun("pretrained")
    [(store, weight)] = prepare(run.config.data, run.tokenizer).train
    assert [[store.fingerprint, weight]] == config["resolved"]["text"]["data.train"]

    overrides = {"train.steps": 4}
    with pytest.raises(pretrax.PretraxError, match=r"data\.include_split_files=True"):
        pretrax.train(pretrax.get_config("pretrained", overrides), "pretrained", extend=True)
    overrides["data.include_split_files"] = True
    pretrax.train(pretrax.get_config("pretrained", overrides), "pretrained", extend=True)
    assert "Resuming from step 3." in capsys.readouterr().err
