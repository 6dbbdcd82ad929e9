"""Reading the text of an existing run again, to score on it or to measure overlap with it."""

import gzip
import json

import pytest
from support import random_run, save_random_weights, write_rows

import pretrax
from pretrax.api import checked
from pretrax.cli.main import main
from pretrax.data import corpus as corpus_module
from pretrax.data.tasks.options import TaskOptions
from pretrax.evaluation.finetuning import FineTuning
from pretrax.evaluation.held_out import HeldOut
from pretrax.exchange.matching import task_settings
from pretrax.training import run_corpus
from pretrax.training.inputs import Inputs
from pretrax.training.run_folder import RunFolder
from pretrax.training.stored import StoredRun
from pretrax.training.task_record import write_task_record
from pretrax.training.training_text import TrainingText

SENTENCES = [f"This is sentence {index} of a small training text." for index in range(60)]
ROWS = [{"text": sentence} for sentence in SENTENCES]


def edit_data_settings(run, removed=(), **changes):
    file = run / "config.json"
    stored = json.loads(file.read_text())
    stored["data"] = {k: v for k, v in stored["data"].items() if k not in removed} | changes
    file.write_text(json.dumps(stored))


def open_as_format_1(run):
    edit_data_settings(run, removed=["include_split_files", "format", "header"])
    return HeldOut(pretrax.load(run), None, "dev", apart=False, field=None, encoding="utf-8")


def measure_sentence(run):
    return TrainingText(RunFolder(run)).measure_pairs([(SENTENCES[0], "")])


@pytest.mark.parametrize("name", ["corpus", "markup.txt"])
def test_a_format_1_run_is_scored_on_its_own_text(tmp_path, corpus, name):
    write_rows(tmp_path / "corpus/a.jsonl", ROWS[:50])
    write_rows(tmp_path / "corpus/test.jsonl", ROWS[50:])
    (tmp_path / "markup.txt").write_text("\n".join(['<doc id="1">', *SENTENCES * 3, "</doc>"]))
    settings = {"data.train": str(tmp_path / name), "data.valid": None}
    settings |= {"data.include_split_files": True, "data.format": "text"}
    run = random_run(tmp_path / "run", corpus | settings)
    held_out = open_as_format_1(run)
    assert held_out.store[0].fingerprint == RunFolder(run).read()[1].text["data.valid"]
    assert "training_overlap_unknown" not in held_out.overlap


@pytest.mark.parametrize(
    ("first_row", "has_header"), [("Shakespeare\tModern", True), ("a b c\tthe text of it", False)]
)
@pytest.mark.parametrize("has_valid", [False, True])
def test_format_1_pairs_keep_their_header(tmp_path, corpus, first_row, has_header, has_valid):
    rows = [f"{sentence}\t{sentence[::-1]}" for sentence in SENTENCES]
    (tmp_path / "train.tsv").write_text("\n".join([first_row, *rows[:50]]))
    (tmp_path / "valid.tsv").write_text("\n".join([first_row.upper(), *rows[50:]]))
    settings = {"data.train": str(tmp_path / "train.tsv"), "data.header": has_header}
    settings["data.valid"] = str(tmp_path / "valid.tsv") if has_valid else None
    run = random_run(tmp_path / "run", corpus | settings, "transformer")
    held_out = open_as_format_1(run)
    assert held_out.store[0].fingerprint == RunFolder(run).read()[1].text["data.valid"]
    assert "training_overlap_unknown" not in held_out.overlap


@pytest.fixture
def cold_run(tmp_path, corpus, monkeypatch):
    """Return a run with a text fingerprint, whose text is not in the cache."""
    settings = {"data.train": str(write_rows(tmp_path / "train.jsonl", ROWS))}
    settings["data.valid"] = str(write_rows(tmp_path / "valid.jsonl", [ROWS[1], {"text": "New."}]))
    run = random_run(tmp_path / "run", corpus | settings)
    write_task_record(run, Inputs(checked(pretrax.get_config(run))))
    monkeypatch.setenv("PRETRAX_CACHE", str(tmp_path / "cache"))
    return run


def test_overlap_is_measured_without_tokenizing(cold_run, monkeypatch):
    monkeypatch.delattr(corpus_module, "_tokenize")
    assert measure_sentence(cold_run) == {"training_overlap": 1}


def test_a_recompressed_corpus_is_accepted_and_a_changed_one_is_not(cold_run, tmp_path):
    path = tmp_path / "train.jsonl.gz"
    path.write_bytes(gzip.compress((tmp_path / "train.jsonl").read_bytes()))
    edit_data_settings(cold_run, train=str(path))
    assert measure_sentence(cold_run) == {"training_overlap": 1}
    edit_data_settings(cold_run, train=str(write_rows(tmp_path / "train.jsonl", ROWS[:-1])))
    assert "has changed" in measure_sentence(cold_run)["training_overlap_unknown"]


@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_a_large_corpus_is_read_only_from_the_cache(cold_run, monkeypatch, has_fingerprint):
    if not has_fingerprint:
        (cold_run / run_corpus.FINGERPRINT_FILE).unlink()
    monkeypatch.setattr(run_corpus, "MAX_UNCACHED_BYTES", 1000)
    # A file this new would have its digest left out of the cache.
    monkeypatch.setattr("pretrax.data.digests._CLOCK_TICK", 0)
    assert "pretrax prepare --config run" in measure_sentence(cold_run)["training_overlap_unknown"]
    assert main(["prepare", "--config", str(cold_run)]) == 0
    assert measure_sentence(cold_run) == {"training_overlap": 1}


def test_a_missing_tfds_corpus_is_not_downloaded(cold_run, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.delattr("pretrax.data.tfds.shards")
    edit_data_settings(cold_run, train="tfds:tiny_shakespeare")
    assert "is missing" in measure_sentence(cold_run)["training_overlap_unknown"]


def test_a_fine_tuned_run_remembers_format_and_header(cold_run, tmp_path):
    task = tmp_path / "task.dat"
    task.write_text("".join(f"Task row number {i}\t{i % 2}\n" for i in range(20)))
    columns = {"text": "#1", "label": "#2"}
    options = TaskOptions(format="tsv", header=False)
    tuning = FineTuning(StoredRun(cold_run), task, 1, columns, "utf-8", {}, task_settings, options)
    run = save_random_weights(tmp_path / "tuned", tuning.config, tuning)
    write_task_record(run, tuning)
    overlap = TrainingText(RunFolder(run)).measure_pairs([("Task row number 0", "")])
    assert overlap == {"training_overlap": 1}
