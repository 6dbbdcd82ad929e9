"""A fine-tuned run is not scored on the rows that it has seen, in whatever file they are."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import write_rows
from toy_tasks import SUBJECTS, THINGS, VERBS, write_task

import pretrax
from pretrax import PretraxError
from pretrax.cli.main import main
from pretrax.cli.output import print_scores
from pretrax.data.tasks.items import Item
from pretrax.data.tasks.options import DEFAULT_OPTIONS
from pretrax.data.tasks.row_hashes import SeenRows
from pretrax.evaluation.finetuning import FineTuning
from pretrax.evaluation.task_history import find_seen_rows, measure_overlap
from pretrax.evaluation.yardsticks import Evaluation
from pretrax.exchange.matching import task_settings
from pretrax.training.run_folder import RunFolder
from pretrax.training.stored import StoredRun
from pretrax.training.task_record import RECORD_FILE, TaskRecord, write_task_record

pytestmark = pytest.mark.integration

ROWS = [
    {"text": f"{subject} {verb} {thing}", "label": VERBS.index(verb)}
    for subject in SUBJECTS
    for thing in THINGS
    for verb in VERBS
]
TASK_ROWS = ROWS[:50]
NEW_ROWS = ROWS[50:]
ONE_STEP = {"mesh.data": 1, "train.steps": 1}


@pytest.fixture(scope="module")
def tuned(run_of, tmp_path_factory):
    """A run that trained on 45 of TASK_ROWS and held out 5. Its task has been deleted."""
    task = tmp_path_factory.mktemp("task")
    write_rows(task / "train.jsonl", [*TASK_ROWS, {"text": "The cat", "label": -1}])
    write_rows(task / "test.jsonl", [row | {"label": -1} for row in NEW_ROWS])
    directory = tmp_path_factory.mktemp("tuned")
    result = pretrax.finetune(run_of("bert"), task, directory, ONE_STEP)
    shutil.rmtree(task)
    return SimpleNamespace(directory=directory, result=result, model=pretrax.load(directory))


def prepare_finetuning(source, task, workdir=None):
    return FineTuning(
        StoredRun(source), task, 1, {}, "utf-8", {}, task_settings, DEFAULT_OPTIONS, workdir
    )


def test_unlabelled_split_gets_predictions_and_no_score(tuned):
    assert tuned.model.objective.settings.labels == ("0", "1", "2", "3")
    assert "test" not in tuned.result
    lines = (tuned.directory / tuned.result["predictions"]["test"]).read_text().splitlines()
    rows = list(map(json.loads, lines))
    assert [row["text"] for row in rows] == [row["text"] for row in NEW_ROWS]
    assert {row["prediction"] for row in rows} <= set("0123")


def test_copy_in_another_format_scores_the_dev_rows(tuned, tmp_path):
    lines = [f"{row['label']}\t{row['text']}\n" for row in reversed(TASK_ROWS)]
    (tmp_path / "copy.tsv").write_text("label\tsentence\n" + "".join(lines))
    [score] = pretrax.evaluate(tuned.model, tmp_path / "copy.tsv")
    assert (score["split"], score["count"]) == ("dev", 5)
    assert score["value"] == tuned.result["dev"][0]["value"]
    assert score["details"]["excluded_training_rows"] == 45


def test_test_file_is_scored_on_its_new_rows(tuned, tmp_path, capsys):
    write_rows(tmp_path / "test.jsonl", [*ROWS, {"text": "A sailor", "label": -1}])
    [score] = pretrax.evaluate(tuned.model, tmp_path)
    predictions = pretrax.predict(tuned.model, write_rows(tmp_path / "new.jsonl", NEW_ROWS))
    correct_count = sum(row["prediction"] == str(row["label"]) for row in predictions)
    assert (score["split"], score["count"]) == ("test", 14)
    assert score["value"] == correct_count / 14
    print_scores([score])
    output = capsys.readouterr().out
    assert "45 rows repeat training" in output
    assert "5 rows repeat dev" in output
    assert "1 rows have no label" in output


def test_score_on_training_rows_is_labelled(tuned, tmp_path, capsys):
    file = write_rows(tmp_path / "all.jsonl", TASK_ROWS)
    training = prepare_finetuning(tuned.directory, file).data.splits["train"][:8]
    rows = [{"text": item.texts[0], "label": item.target} for item in training]
    [score] = pretrax.evaluate(tuned.model, write_rows(tmp_path / "subset.jsonl", rows))
    assert (score["split"], score["details"]["training_overlap"]) == ("train", 1)
    print_scores([score])
    assert "100.0% trained on" in capsys.readouterr().out


def test_descendants_inherit_seen_rows(tuned, tmp_path):
    write_rows(tmp_path / "train.jsonl", NEW_ROWS[:4])
    write_rows(tmp_path / "dev.jsonl", NEW_ROWS[:8])
    write_rows(tmp_path / "test.jsonl", ROWS)
    tuning = prepare_finetuning(tuned.directory, tmp_path)
    assert len(tuning.record.seen.training) == 45 + 4
    for split, expected in {"dev": NEW_ROWS[4:8], "test": NEW_ROWS[8:]}.items():
        texts = [item.texts[0] for item in tuning.scored[split].items]
        assert texts == [row["text"] for row in expected]

    pretrained = tmp_path / "pretrained"
    write_task_record(pretrained, SimpleNamespace(source=tuned.model.stored))
    (pretrained / "config.json").touch()
    assert len(find_seen_rows(RunFolder(pretrained)).training) == 45


def test_probe_leaves_out_rows_that_it_was_fitted_on(run_of, tmp_path):
    write_rows(tmp_path / "train.jsonl", TASK_ROWS)
    write_rows(tmp_path / "test.jsonl", [row | {"text": row["text"].upper()} for row in ROWS])
    [score] = pretrax.evaluate(run_of("bert"), tmp_path)
    assert (score["count"], score["details"]["excluded_training_rows"]) == (14, 50)


def test_rows_from_the_pretraining_text_are_labelled(run_of, corpus):
    documents = Path(corpus["data.train"]).read_text().splitlines()
    texts = [max((json.loads(line)["text"] for line in documents), key=len), "new", "rows", "here"]
    scored = SeenRows().select_unseen([Item("", (text,)) for text in texts], "regression", "test")
    details = measure_overlap(scored, "regression", RunFolder(run_of("bert")))
    assert details == {"training_overlap": 0.25}


def test_resuming_refuses_a_changed_unlabelled_split(run_of, tuned, tmp_path):
    write_rows(tmp_path / "train.jsonl", TASK_ROWS)
    write_rows(tmp_path / "test.jsonl", [{"text": "Another row"}])
    with pytest.raises(PretraxError, match=r"data\.test is not the text"):
        pretrax.finetune(run_of("bert"), tmp_path, tuned.directory, ONE_STEP)


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """The stored runs, beside the task that the fine-tuned one was trained on."""
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    return write_task(Path("task"), "classification", rows=16)


def test_format_1_rows_are_derived_from_unchanged_files(format_1):
    assert not Path("fine-tuned", RECORD_FILE).exists()
    model = pretrax.load("fine-tuned")
    assert Evaluation(model).yardstick(format_1 / "train.jsonl").split == "train"

    write_rows(format_1 / "train.jsonl", TASK_ROWS)
    [score] = pretrax.evaluate(
        model, write_rows(Path("new.jsonl"), [{"text": "a", "label": VERBS[0]}])
    )
    assert score["details"]["training_overlap"] is None
    assert "moved or changed" in score["details"]["training_overlap_unknown"]


def test_format_1_run_resumes_with_its_own_labels(format_1):
    file = write_rows(Path("marked.jsonl"), [*ROWS, *[{"text": "The cat", "label": -1}] * 2])
    resumed = prepare_finetuning("pretrained", file, "fine-tuned")
    fresh = prepare_finetuning("pretrained", file, "new")
    assert set(resumed.config.objective.labels) - set(fresh.config.objective.labels) == {"-1"}


def test_format_1_run_resumes_and_gains_a_record(format_1):
    Path("fine-tuned/result.json").unlink()
    overrides = {"mesh.data": 1, "optimizer.lr": 0.1}
    result = pretrax.finetune("pretrained", format_1, "fine-tuned", overrides, epochs=1)
    record = TaskRecord.read(Path("fine-tuned"))
    assert result["steps"] == 1
    assert record.has_format_1_splits
    assert len(record.seen.training) == len(
        set((format_1 / "train.jsonl").read_text().splitlines())
    )


def test_command_line_options_reach_the_reader(tuned, tmp_path, capsys):
    lines = [f"{row['text']},{row['label']}\n" for row in NEW_ROWS]
    (tmp_path / "rows.data").write_text("".join([*lines, "The cat,skip\n"]))
    options = "--format csv --no-header --column text=1 --column label=2 --unlabelled=skip --json"
    file = str(tmp_path / "rows.data")
    assert main(["evaluate", str(tuned.directory), file, *options.split()]) == 0
    [score] = json.loads(capsys.readouterr().out)["scores"]
    assert (score["count"], score["details"]["unlabelled_rows"]) == (14, 1)
