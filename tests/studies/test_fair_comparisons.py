"""What a comparison ranks, pools and writes."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_runs import STEPS, made_up_run
from support import logged, write_stories

import pretrax
from pretrax.cli.main import main
from pretrax.studies import launchers, statistics, sweeping, tables
from pretrax.studies.redaction import redact_paths
from pretrax.studies.survey import survey
from pretrax.training import costs

pytestmark = pytest.mark.integration

SUFFIXES = ("html", "csv", "md", "tex", "json")


@pytest.fixture
def sweep_settings(corpus, monkeypatch):
    """Return the settings of a small sweep, whose trials run in this process."""

    def run_trials(self, trials):
        for trial in trials:
            trial()
            yield trial, "its log"

    monkeypatch.setattr(launchers.Local, "run", run_trials)
    monkeypatch.setattr(sweeping, "_surveyed", survey)
    return corpus | {"sweep.tokens": 500, "sweep.points": 1, "sweep.seeds": 1, "sweep.rates": 1}


def get_scores(comparison, name):
    return next(each["scores"] for each in comparison["yardsticks"] if each["name"] == name)


def write_all_formats(runs, output_directory):
    files = [output_directory / f"out.{suffix}" for suffix in SUFFIXES]
    comparison = pretrax.compare(runs, out=files)
    return comparison, {file.suffix[1:]: file.read_text() for file in files}


def update_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def update_final_cards(run, **changes):
    for file in run.glob(f"scores/*_{STEPS}.json"):
        if json.loads(file.read_text())["value"] is not None:
            update_json(file, **changes)


def test_an_overfitted_arm_is_scored_at_its_best_checkpoint(tmp_path, sweep_settings, capsys):
    settings = sweep_settings | {
        "data.train": write_stories(tmp_path / "train.jsonl", documents=1, seed=0),
        "data.valid": write_stories(tmp_path / "valid.jsonl", documents=8, seed=1),
        "train.steps": 120,
        "optimizer.lr": 0.03,
    }
    comparison = pretrax.sweep({"arms": [{}]}, tmp_path / "sweep", settings)
    (arm,) = comparison["arms"]
    run = Path(arm["runs"][0]["folder"])
    losses = {each["step"]: each["valid_loss"] for each in logged(run) if "valid_loss" in each}
    best_step = min(losses, key=losses.get)
    assert arm["runs"][0]["scored_step"] == best_step < 60
    assert arm["epochs"] > 40
    assert any(f"step {best_step} for seed 0" in note for note in comparison["notes"])

    def evaluate(best):
        rows = pretrax.evaluate(pretrax.load(run, best=best), "likelihood", tokens=500, apart=True)
        return next(row["value"] for row in rows if row["metric"] == "bits_per_byte")

    capsys.readouterr()
    best_score = evaluate(best=True)
    assert "overfitted" not in capsys.readouterr().err
    assert get_scores(comparison, "likelihood")[0]["mean"] == best_score < evaluate(best=False)
    assert f"best=True, to use step {best_step}" in capsys.readouterr().err

    # The second half of the validation text is reported, so validation read only the first.
    result = json.loads((run / "result.json").read_text())
    reported_count = get_scores(comparison, "likelihood")[0]["count"]
    assert result["valid_tokens_count"] + reported_count <= result["data"]["valid"]["tokens"]
    assert not any("is also scored" in note for note in comparison["notes"])


@pytest.mark.slow
def test_a_sweep_of_an_earlier_flop_count_keeps_its_steps(tmp_path, sweep_settings, monkeypatch):
    def overcharge(*arguments):
        count = count_step_flops(*arguments)
        return count._replace(model=count.model * 3 // 2)

    count_step_flops = costs.count_step_flops
    settings = {key: value for key, value in sweep_settings.items() if key != "train.steps"}
    base = pretrax.get_config("modern", {"train.steps": 4})
    arms = [{"name": "default"}, {"name": "given", "train.flops": 4e7}]
    with monkeypatch.context() as patched:
        patched.setattr(costs, "count_step_flops", overcharge)
        charged = pretrax.sweep({"base": base, "arms": arms}, tmp_path, settings)["arms"]
    record = json.loads((tmp_path / "sweep.json").read_text())
    for arm in record["arms"]:
        del arm["charges_executed_flops"]
    (tmp_path / "sweep.json").write_text(json.dumps(record))
    for file in tmp_path.glob("runs/*/*/result.json"):
        result = json.loads(file.read_text())
        del result["optimizer_flops"], result["epochs"]
        file.write_text(json.dumps(result))

    for _ in range(2):
        comparison = pretrax.sweep(
            {"base": base, "arms": arms}, tmp_path, settings | {"sweep.seeds": 2}
        )
        for arm, earlier_arm in zip(comparison["arms"], charged, strict=True):
            assert [run["steps"] for run in arm["runs"]] == [earlier_arm["steps"]] * 2
            assert arm["seeds"] == 2
            assert arm["flops"] == pytest.approx(earlier_arm["flops"] * 2 / 3)
    assert len(list(tmp_path.glob("runs/*/*/result.json"))) == 4
    assert any("default 67%" in note for note in comparison["notes"])


def test_flops_that_cannot_be_recounted_are_not_equal_to_executed_ones(tmp_path):
    made_up_run(tmp_path / "new", 0.6)
    old_run = made_up_run(tmp_path / "old", 0.9, optimizer__lr=0.1)
    result = json.loads((old_run / "result.json").read_text())
    del result["optimizer_flops"]
    (old_run / "result.json").write_text(json.dumps(result))
    config = json.loads((old_run / "config.json").read_text())
    update_json(old_run / "config.json", objective=config["objective"] | {"name": "moved.py"})
    groups = pretrax.compare(tmp_path)["groups"]
    assert [group["equal"] for group in groups] == ["flops", "charged_flops"]


def test_a_dry_run_has_optimizer_flops_and_names_too_small_a_budget(monkeypatch, capsys):
    monkeypatch.setattr(sweeping, "_surveyed", survey)
    sweep = {"arms": [{"model.layers": 1}, {"model.layers": 2, "optimizer.name": "adamw"}]}
    plan = pretrax.plan_sweep(sweep, {"train.flops": 4e10, "optimizer.lr": 0.01})
    assert [arm["optimizer_flops"] > 0 for arm in plan["arms"]] == [True, False]
    monkeypatch.setattr(pretrax, "plan_sweep", lambda *_: plan)
    assert main(["sweep", "--dry-run"]) == 0
    assert "until every arm has 50 steps" in capsys.readouterr().out


def test_every_format_has_the_costs_and_the_overlap_and_no_local_path(tmp_path):
    directory = tmp_path / "Jane Doe" / "my project"
    runs = []
    for name in ("first", "second"):
        settings = {"data.train": str(directory / name / "text.txt"), "optimizer.lr": 0.1}
        runs.append(made_up_run(directory / "runs" / name, 0.8, text=name, **settings))
    update_final_cards(runs[0], details={"training_overlap": 0.92})
    failed_run = made_up_run(directory / "runs" / "failed", 0.8, optimizer__lr=0.2)
    shutil.rmtree(failed_run / "scores")
    comparison, texts = write_all_formats([*runs, failed_run], tmp_path)

    assert str(directory) in comparison["arms"][2]["runs"][0]["reason"]
    for suffix, text in texts.items():
        for part in (tmp_path.name, "Jane", "Doe", "project"):
            assert part not in text, suffix
        for expected in ("optimizer.flops", "epochs", "92.?% trained on|training.overlap"):
            assert re.search(expected, text, re.IGNORECASE), suffix
    assert "first/text.txt" in texts["html"] and "second/text.txt" in texts["html"]
    row = next(csv.DictReader(io.StringIO(texts["csv"])))
    assert (row["optimizer_flops"], row["training_overlap"]) == ("250000000000.0", "0.92")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data/me/obj.py", "obj.py"),
        ("pretrax sweep --config.sweep.tasks=/a/x,/b/y", "pretrax sweep --config.sweep.tasks=x,y"),
        ("pretrax compare '--task=/a/my tasks/x' runs", "pretrax compare --task=x runs"),
        ("No such file: '/a/my files/x.txt'.", "No such file: 'x.txt'."),
        ("Cannot read /a/b/x.txt: see ~/logs/y.", "Cannot read x.txt: see y."),
        ("tokens:/a/b/*.bin and ../../me/x", "tokens:*.bin and x"),
        (f"{Path.home()} is full", "~ is full"),
        *((text, text) for text in ("n/a", "gs://bucket/run", "runs/a/*/b", "3 / 4", "</b>")),
    ],
)
def test_paths_are_cut_to_their_names(text, expected):
    assert redact_paths(text).replace("'", "") == expected.replace("'", "")


def test_runs_in_unrelated_directories_are_not_named_by_their_whole_paths(tmp_path):
    runs = [
        made_up_run(tmp_path / "home" / "jane" / "runs" / "a", 0.8),
        made_up_run(tmp_path / "scratch" / "b", 0.8, optimizer__lr=0.1),
    ]
    assert [arm["name"] for arm in pretrax.compare(runs)["arms"]] == ["runs/a", "scratch/b"]


def test_two_seeds_give_intervals_within_the_range_of_an_accuracy(tmp_path):
    for seed, skill in enumerate([0.7, 0.9]):
        made_up_run(tmp_path / f"good-{seed}", skill, seed)
        made_up_run(tmp_path / f"poor-{seed}", 1 - skill, seed, optimizer__lr=0.1)
    comparison = pretrax.compare(tmp_path)
    good, poor = get_scores(comparison, "word_order")
    assert (good["high"], poor["low"]) == (1, 0)
    (difference,) = comparison["yardsticks"][0]["differences"]
    assert -1 <= difference["low"] < 0 < difference["high"] == 1
    assert f"{good['mean']:.3f} (0.000 to 1.000)" in tables.as_markdown(comparison)


@given(
    st.sampled_from(["accuracy_per_byte", "entity_f1", "spearman", "bleu", "pseudo_bits_per_byte"]),
    st.lists(st.floats(0, 1), min_size=2, max_size=4),
    st.floats(0, 1),
)
def test_bounds_remove_only_impossible_values_from_an_interval(metric, values, true_value):
    resampled = np.repeat(np.array(values)[:, None], 4, axis=1)
    estimate = statistics.mean_of(statistics.Sample(np.array(values), resampled, 100))
    low, high = estimate.interval(statistics.get_metric_bounds(metric))
    assert (-1 if metric == "spearman" else 0) <= low <= high
    assert high <= {"bleu": 100, "pseudo_bits_per_byte": np.inf}.get(metric, 1)
    free_low, free_high = estimate.interval()
    assert (low <= true_value <= high) == (free_low <= true_value <= free_high)


def test_a_seed_that_was_scored_on_other_text_is_not_pooled(tmp_path):
    runs = [made_up_run(tmp_path / f"run-{seed}", 0.8, seed) for seed in range(3)]
    update_final_cards(runs[2], text="edited")
    (arm,) = pretrax.compare(tmp_path)["arms"]
    assert [run["status"] for run in arm["runs"]] == ["finished", "finished", "excluded"]
    assert arm["runs"][2]["reason"] == "It differs from seed 0 in its test text."


@pytest.mark.parametrize(
    "change",
    [{"initial_weights": "other"}, {"warmup_steps": 7}, {"precision": "bfloat16"}],
    ids=str,
)
def test_runs_with_equal_settings_and_another_history_are_separate_arms(tmp_path, change):
    made_up_run(tmp_path / "a", 0.8, seed=0)
    config_file = made_up_run(tmp_path / "b", 0.8, seed=1) / "config.json"
    update_json(config_file, resolved=json.loads(config_file.read_text())["resolved"] | change)
    assert [arm["seeds"] for arm in pretrax.compare(tmp_path)["arms"]] == [1, 1]


def test_arms_with_different_items_are_noted(tmp_path):
    made_up_run(tmp_path / "a", 0.9)
    update_final_cards(made_up_run(tmp_path / "b", 0.6, optimizer__lr=0.1), count=140)
    notes = pretrax.compare(tmp_path)["notes"]
    assert "retrieval does not give every arm the same items: a has 200, and b has 140." in notes


def test_outdated_scores_stand_with_a_note_only_among_their_kind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The stored sweep's text is not here.
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/sweep", "sweep")
    comparison = pretrax.compare("sweep")
    assert comparison["arms"][0]["status"] == "finished"
    assert any(note.startswith("An earlier version") for note in comparison["notes"])
    assert comparison["arms"][0]["optimizer_flops"] > 0

    new_run = made_up_run(tmp_path / "new", 0.8)
    assert pretrax.compare(["sweep", new_run])["arms"][0]["status"] == "failed"
