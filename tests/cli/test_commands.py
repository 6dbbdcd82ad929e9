import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import MASK

import pretrax
from pretrax.api import checked
from pretrax.cli.main import main, split_overrides
from pretrax.training.step import Stepper

ROOT = Path(__file__).parents[2]


def flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config brt", "Did you mean bert"),
        ("--config gpt2:125m", "Did you mean 124m"),
        ("--config missing.py", "no file .*missing.py"),
        ("--config.model.widht=64", "model.widht is not a setting. Did you mean width"),
        ("--config.modle.width=64", "Did you mean model"),
        ("--config.lr=0.1", "Did you mean optimizer.lr"),
        ("--config.model.width=wide", "model.width cannot be 'wide'"),
        ("--config.model.layers=1.5", "model.layers cannot be '1.5'"),
        ("--config.model.dropout=1", "model.dropout cannot be '1'"),
        ("--config.optimizer.lr=nan", "optimizer.lr cannot be"),
        ("--config.optimizer.name=sgd", "'adamw', 'lamb', 'muon' or 'adagrad'"),
        ("--config.model.width", "has no value"),
        ("--model.width=64", "Write a setting as --config"),
        ("--config.objective.name=mml", "Did you mean mlm"),
        ("--config.objective.rate=0.2", "objective.rate is not a setting of clm"),
        ("--config.model.heads=3", "does not divide"),
        ("--config gpt2 --config.objective.name=memory_lm", "cannot use model.positions=learned"),
        ("--config bert --config.objective.name=plm --config.objective.memory=8", "rotary or"),
        ("--config bert --config.objective.mask_share=0.95", "more than 1"),
        ("--config gpt2 --config.model.max_positions=8", "more than model.max_positions"),
        ("--config.train.microbatches=3", "does not divide the 4 rows"),
        ("--config.mesh.data=3", "multiple of 3"),
        ("--config.mesh.fsdp=16", "needs 16 devices"),
        ("--config.model.attention=splash", "has no splash kernel"),
        ("--processes 2", "Give all of --coordinator"),
        ("--config.train.tokens=1e6", "each set the budget"),
        ("--config.optimizer.warmup=100", "outlast"),
        ("--config.data.train=nowhere/*.txt", "nowhere"),
        ("--config.data.tokenizer=nowhere.json", "nowhere.json"),
        ("--config.train.init_from=nowhere", "no run folder nowhere"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_compiles(
    tmp_path, corpus, capsys, monkeypatch, arguments, message
):
    monkeypatch.setattr(Stepper, "_initialize", lambda *_: pytest.fail("compiled"))
    workdir = tmp_path / "run"
    assert main(["train", "--workdir", str(workdir), *flags(corpus), *arguments.split()]) == 1
    [error] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert re.search(message, error)
    assert not workdir.exists()


def test_values_are_read_as_their_settings_type():
    words = "train.steps=1e3 model.windows=0,8 model.softcap=none model.tie_head=true"
    words += " data.train=2024_01"
    _, overrides = split_overrides(
        [f"--config.{word}" for word in words.split()] + ["--config.model.layers", "2"]
    )
    config = checked(pretrax.get_config("modern", overrides))
    assert (config.train.steps, config.data.train, config.model.layers) == (1000, "2024_01", 2)
    assert (config.model.windows, config.model.softcap, config.model.tie_head) == (
        (0, 8),
        None,
        True,
    )


def test_a_preset_by_path_is_the_preset_and_a_new_objective_drops_its_settings():
    assert checked(f"{ROOT}/configs/bert.py:base") == checked("BERT:Base")
    assert checked(pretrax.get_config("bert", {"objective.name": "clm"})).objective_name == "clm"


def test_a_config_file_may_give_only_what_it_changes(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config():\n    return {'model': {'layers': 3}}\n")
    assert checked(tmp_path / "mine.py").model == checked("modern").model.replace(layers=3)


def test_a_misspelt_attribute_in_python_is_caught():
    config = pretrax.get_config()
    config.train.stpes = 5
    with pytest.raises(pretrax.PretraxError, match="Did you mean steps"):
        pretrax.plan(config)


def test_plan_prints_the_count_and_both_decay_groups(capsys):
    assert main(["plan", "--config", "albert:base", "--config.mesh.data=1"]) == 0
    output = capsys.readouterr().out
    assert "11,683,584" in output
    assert re.search(r"pooler.kernel .* yes", output) and re.search(r"pooler.bias .* no", output)


@pytest.mark.parametrize(
    ("preset", "pattern"),
    [("gpt2", r"\(\S+\)\w* "), ("bert", r"\{\[MASK\]→\S+\}"), ("xlnet", r"\{1:.*\}")],
)
def test_show_marks_the_targets(corpus, capsys, preset, pattern):
    assert main(["show", "--config", preset, *flags(corpus)]) == 0
    assert re.search(pattern, capsys.readouterr().out.split("Row 1")[1])


def test_train_prints_progress_and_sees_the_rows_that_show_printed(tmp_path, corpus, capsys):
    arguments = [*flags(corpus), "--config.objective.name=mlm", "--json"]
    assert main(["show", "--rows=4", *arguments]) == 0
    tokens = [token for row in json.loads(capsys.readouterr().out) for token in row["tokens"]]
    assert main(["train", "--workdir", str(tmp_path), *arguments]) == 0
    output, progress = capsys.readouterr()
    assert json.loads(output)["steps"] == 6
    assert re.search(r"step 5/6  loss \d\.\d+  [\d,]+ tokens/s  0:00:\d\d left", progress)
    first = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert first["tokens_count"] == sum(token["target_id"] is not None for token in tokens)
    masked = sum(token["input_id"] == MASK for token in tokens)
    assert first["mask_share"] == pytest.approx(masked / first["tokens_count"])
    assert main(["generate", str(tmp_path)]) == 1
    assert "does not predict next tokens" in capsys.readouterr().err


def test_version_needs_no_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"pretrax {importlib.metadata.version('pretrax')}\n"


def test_help_does_not_import_jax():
    code = "import sys; from pretrax.cli.main import build_parser; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    shown = subprocess.run(
        [sys.executable, ROOT / "train.py", "--help"], capture_output=True, text=True
    )
    assert "--workdir" in shown.stdout
