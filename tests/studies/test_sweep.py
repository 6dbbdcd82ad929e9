import json
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support import write_rows, write_stories

import pretrax
from pretrax.configs.sweeps import axis, study
from pretrax.studies import launchers, sweeping, tables
from pretrax.studies.design import Design
from pretrax.studies.survey import survey
from pretrax.training import session

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def small(corpus, tmp_path_factory):
    valid = write_stories(tmp_path_factory.mktemp("valid") / "valid.jsonl", documents=24, seed=1)
    return corpus | {"data.valid": valid, "sweep.tokens": 500, "sweep.points": 1, "sweep.seeds": 1}


@pytest.fixture
def ran(monkeypatch):
    """Runs the trials in this process, which is quicker, and lists their titles."""
    titles = []

    def run(self, trials):
        for trial in trials:
            titles.append(trial.title)
            trial()
            yield trial, "its log"

    monkeypatch.setattr(launchers.Local, "run", run)
    monkeypatch.setattr(sweeping, "_surveyed", survey)
    return titles


def cards(run):
    return [json.loads(file.read_text()) for file in run.glob("scores/*")]


def test_search_seeds_resuming_and_a_new_arm(tmp_path, small, ran, monkeypatch):
    settings = small | {"sweep.rates": (1e-6, 1, 1e30), "sweep.choose_by": "likelihood"}
    first = study("modern", axis("optimizer.beta1", [0.9]))
    comparison = pretrax.sweep(first, tmp_path, settings | {"sweep.seeds": 2, "sweep.points": 2})
    (arm,) = comparison["arms"]
    low, middle, high = (tried["score"] for tried in arm["search"])
    assert low < middle and high is None
    assert (arm["rate"], arm["rate_at_edge"], arm["seeds"], len(ran)) == (0.01, False, 2, 5)
    path = [point["flops"] for point in comparison["yardsticks"][0]["scores"][0]["first_seed"]]
    assert path == [arm["flops"] / 2, arm["flops"]]

    # With validation text only, the search and the report read different halves of it.
    (search,), (seed,) = (tmp_path.glob(f"runs/*/lr0.01-{end}") for end in ("search", "seed0"))
    assert {card["text"] for card in cards(search)}.isdisjoint(card["text"] for card in cards(seed))

    ran.clear()
    pretrax.sweep(first, tmp_path, settings)
    assert ran == []
    moved = shutil.copytree(tmp_path, tmp_path.with_name("moved"))
    assert tables.as_csv(pretrax.compare(moved)) == tables.as_csv(pretrax.compare(tmp_path))

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(launchers.Local, "settle", lambda _: signal.raise_signal(signal.SIGINT))
        pretrax.sweep(first, tmp_path, settings)
    assert pretrax.compare(tmp_path)["arms"][0]["status"] == "finished"

    settings["sweep.rates"] = (1e-6, 1)
    wider = study("modern", axis("optimizer.beta1", [0.8, 0.9]))
    comparison = pretrax.sweep(wider, tmp_path, settings)
    assert [title.partition(",")[0] for title in ran] == ["beta1=0.8"] * 3
    assert any("highest rate of the search won" in note for note in comparison["notes"])
    with pytest.raises(pretrax.PretraxError, match="no arm in common"):
        pretrax.sweep(wider, tmp_path, settings | {"train.steps": 7})


def test_failed_and_diverged_arms_stop_no_other(tmp_path, small, ran, monkeypatch):
    def fragile(config, *arguments, **options):
        if config.optimizer.lr == 0.02:
            raise MemoryError("too large")
        return train(config, *arguments, **options)

    train, settings = session.train, small | {"sweep.rates": 1}
    del settings["optimizer.lr"]
    monkeypatch.setattr(session, "train", fragile)
    sweep = study("modern", axis("optimizer.lr", [0.02, 1e30, 30.0, 0.01]))
    comparison = pretrax.sweep(sweep, tmp_path, settings)
    assert [a["status"] for a in comparison["arms"]] == [
        "failed",
        "diverged",
        "diverged",
        "finished",
    ]
    assert "MemoryError: too large" in (tmp_path / "report.html").read_text()

    ran.clear()
    monkeypatch.setattr(session, "train", train)
    assert pretrax.sweep(sweep, tmp_path, settings)["arms"][0]["status"] == "finished"
    assert ran == ["lr=0.02, rate 0.02, seed 0"]


def test_scores_on_two_versions_of_a_task_are_never_ranked_together(
    tmp_path, small, ran, monkeypatch
):
    def write_pairs(count):
        rows = [{"good": f"The cat {n}", "bad": f"{n} cat The"} for n in range(count)]
        return write_rows(tmp_path / "pairs.jsonl", rows)

    def rows_scored(*arguments):
        yardsticks = pretrax.compare(*arguments)["yardsticks"]
        return [[s["count"] for s in y["scores"]] for y in yardsticks if "pairs" in y["name"]]

    def edit_and_train(*arguments, **options):
        write_pairs(4)
        return train(*arguments, **options)

    train, task, folder = session.train, write_pairs(3), tmp_path / "study"
    sweep, settings = {"arms": [{}]}, small | {"sweep.rates": 1, "sweep.tasks": task}
    with monkeypatch.context() as patched:
        patched.setattr(session, "train", edit_and_train)
        (arm,) = pretrax.sweep(sweep, folder, settings)["arms"]
    assert arm["status"] == "failed" and "has changed" in arm["runs"][0]["reason"]
    pretrax.sweep(sweep, folder, settings)

    write_pairs(5)
    assert rows_scored(folder) == [[4]]
    assert rows_scored(folder, [task]) == [[5]]
    (run,) = folder.glob("runs/*/*seed0")
    later = shutil.copytree(run, tmp_path / "later", ignore=shutil.ignore_patterns("scores"))
    assert rows_scored([folder, later]) == [[5, 5]]


def test_a_choice_that_would_be_unfair_is_refused_before_training(tmp_path, small, ran):
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"good": "The cat", "bad": "cat The"}])
    for settings, message in (
        ({"sweep.choose_by": "likelihood"}, "only if every arm has the same kind"),
        ({"sweep.choose_by": pairs, "sweep.tasks": pairs}, "on the rows that are reported"),
    ):
        with pytest.raises(pretrax.PretraxError, match=message):
            pretrax.sweep("objectives", tmp_path / "study", small | settings)
    assert not (tmp_path / "study").exists()


def test_arms_that_differ_only_in_how_they_compute_get_runs_of_their_own(small):
    design = Design.of({"arms": axis("train.microbatches", [1, 2])}, small)
    assert len({arm.folder for arm in survey(design, [], dry=False).arms}) == 2


@pytest.mark.slow
def test_a_killed_sweep_ends_with_the_table_of_an_unbroken_one(tmp_path, small, ran):
    file = tmp_path / "two.py"
    file.write_text("def get_config(): return {'arms': [{}, {'optimizer.beta1': 0.8}]}")
    settings = small | {"sweep.rates": 1, "train.steps": 400, "train.checkpoint_every": 50}
    unbroken = pretrax.sweep(file, tmp_path / "unbroken", settings)

    workdir, flags = tmp_path / "killed", [f"--config.{k}={v}" for k, v in settings.items()]
    command = [sys.executable, "-m", "pretrax", "sweep", f"--config={file}", *flags, "--json"]
    process = subprocess.Popen([*command, f"--workdir={workdir}"])
    while not list(workdir.glob("runs/*/*/checkpoints/50")):
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert pretrax.compare(workdir)["yardsticks"] == []
    output = subprocess.run([*command, f"--workdir={workdir}"], stdout=subprocess.PIPE, check=True)
    assert json.loads(output.stdout)["yardsticks"] == unbroken["yardsticks"]


def test_baselines_stand_beside_any_budget_and_what_does_not_apply_is_not_zero(
    tmp_path, small, ran
):
    arms = [{"name": "counts", "base": "counts:tfidf"}, {"base": "skipgram"}, {"name": "causal"}]
    settings = {key: value for key, value in small.items() if not key.startswith("optimizer.")}
    comparison = pretrax.sweep(study("modern", arms), tmp_path, settings | {"sweep.rates": (1, 2)})
    assert [(arm["group"], len(arm["search"])) for arm in comparison["arms"]] == [
        (1, 0),
        (1, 2),
        (1, 2),
    ]
    assert [arm["steps"] == 6 for arm in comparison["arms"]] == [False, False, True]
    header, *rows = tables.overview(comparison)
    cells = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert list(cells) == ["counts", "skipgram", "causal", "TF-IDF", "untrained"]
    assert [row["word_order"] == "n/a" for row in cells.values()] == [
        True,
        True,
        False,
        True,
        False,
    ]
    assert 0 < float(cells["TF-IDF"]["retrieval"].split()[0]) < 1


@pytest.mark.slow
def test_arms_that_translate_are_tuned_and_compared_on_bleu(tmp_path, small, ran):
    pairs = [{"en": f"The cat {n} sat.", "de": f"Die Katze {n} sitzt."} for n in range(200)]
    text = {"data.train": str(write_rows(tmp_path / "pairs.jsonl", pairs)), "data.valid": None}
    sweep = study("transformer", axis("model.experts", [1, 2]), {"data.held_out": 0.1})
    comparison = pretrax.sweep(sweep, tmp_path / "sweep", small | text | {"sweep.rates": (1, 2)})
    assert comparison["chosen_by"] == ["translation"]
    assert len({y["metric"]: y for y in comparison["yardsticks"]}["bleu"]["scores"]) == 2


def test_trials_use_the_inputs_that_the_sweep_resolved(tmp_path, small, ran, monkeypatch):
    def run_with_changes(self, trials):
        objective.write_text("raise SystemExit")
        monkeypatch.chdir(tmp_path.parent)
        for trial in trials:
            trial()
            write_stories(tmp_path / "shard-1.jsonl", documents=10, seed=5)
            yield trial, "its log"

    objective = tmp_path / "mine.py"
    objective.write_text("import pretrax.objectives.clm as clm\nclass Mine(clm.CausalLM): ...")
    write_stories(tmp_path / "shard-0.jsonl", documents=60, seed=0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launchers.Local, "run", run_with_changes)
    settings = small | {"data.train": "shard-*.jsonl", "sweep.rates": 1, "sweep.seeds": 2}
    pretrax.sweep(study("modern", axis("objective.name", ["mine.py"])), tmp_path / "out", settings)
    first, second = (json.loads(f.read_text()) for f in sorted(tmp_path.glob("out/runs/*/*.json")))
    assert (first["status"], second["status"]) == ("finished", "failed")
    assert "data.train" in second["reason"] and "changed since the sweep began" in second["reason"]


@pytest.mark.slow
def test_a_format_1_sweep_keeps_its_copies_when_it_gains_a_seed(tmp_path, small, ran, monkeypatch):
    train = tmp_path / "train.jsonl"
    leaked = Path(small["data.valid"]).read_text().splitlines(keepends=True)[:3]
    train.write_text(Path(small["data.train"]).read_text() + "".join(leaked))
    settings = small | {"data.train": str(train), "sweep.rates": 1}
    sweep = study("modern", axis("optimizer.beta1", [0.9]))
    create_design = Design.of
    with monkeypatch.context() as patched:
        patched.setattr(Design, "of", lambda *a: replace(create_design(*a), removes_copies=False))
        pretrax.sweep(sweep, tmp_path / "out", settings)
    record = json.loads((tmp_path / "out/sweep.json").read_text()) | {"pretrax_sweep_format": 1}
    del record["removes_copies"]
    (tmp_path / "out/sweep.json").write_text(json.dumps(record))

    (arm,) = pretrax.sweep(sweep, tmp_path / "out", settings | {"sweep.seeds": 2})["arms"]
    assert (arm["seeds"], len(ran)) == (2, 2)
    results = [json.loads(f.read_text()) for f in tmp_path.glob("out/runs/*/*/result.json")]
    assert [result["data"]["train"]["documents"] for result in results] == [63, 63]
