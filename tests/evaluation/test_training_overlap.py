import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import random_run, save_random_weights, write_rows

import pretrax
from pretrax import PretraxError
from pretrax.api import checked
from pretrax.cli.main import main
from pretrax.data.corpus import prepare
from pretrax.data.store import TokenStore
from pretrax.evaluation.features import View
from pretrax.evaluation.finetuning import FineTuning
from pretrax.evaluation.held_out import HeldOut
from pretrax.evaluation.label_free import retrieval
from pretrax.exchange.matching import task_settings
from pretrax.training import inputs
from pretrax.training.run_folder import RunFolder
from pretrax.training.stored import StoredRun
from pretrax.training.training_text import TrainingText


def generate_document(seed):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(100))


def write_documents(path, seeds):
    return str(write_rows(path, [{"text": generate_document(seed)} for seed in seeds]))


def get_held_out(run, text=None, split="test"):
    return HeldOut(pretrax.load(run), text, split, apart=False, field=None, encoding="utf-8")


@pytest.fixture
def settings(tmp_path, corpus):
    seeds = {"train": range(30), "valid": range(30, 33), "test": range(33, 36)}
    paths = {f"data.{k}": write_documents(tmp_path / f"{k}.jsonl", v) for k, v in seeds.items()}
    return corpus | paths | {"model.layers": 2}


def test_the_overlap_of_named_text_is_measured_by_content(tmp_path, settings):
    run = random_run(tmp_path / "run", settings)
    assert get_held_out(run).overlap == {"training_overlap": 0}
    assert get_held_out(run, settings["data.train"]).overlap == {"training_overlap": 1}
    excerpt = tmp_path / "excerpt.txt"
    excerpt.write_text("\n\n".join(map(generate_document, [4, 5, 100, 101, 102, 103])).upper())
    assert get_held_out(run, excerpt).overlap["training_overlap"] == pytest.approx(1 / 3, abs=0.02)

    queries = [generate_document(100), generate_document(3), "", generate_document(7)[60:]]
    assert TrainingText(RunFolder(run)).find_texts(queries).tolist() == [False, True, False, True]

    pairs = [(generate_document(3), "a" * 500), (generate_document(100), "b" * 500)]
    assert TrainingText(RunFolder(run)).measure_pairs(pairs) == {"training_overlap": 0.5}

    Path(settings["data.train"]).unlink()
    overlap = get_held_out(run, excerpt).overlap
    assert overlap["training_overlap"] is None
    assert "missing or has changed" in overlap["training_overlap_unknown"]


def test_the_training_text_of_an_ancestor_counts(tmp_path, settings):
    parent = random_run(tmp_path / "parent", settings)
    changes = {
        "data.train": write_documents(tmp_path / "more.jsonl", range(100, 110)),
        "data.test": write_documents(tmp_path / "mixed.jsonl", [0, 200]),
        "train.init_from": str(parent),
    }
    child = random_run(tmp_path / "child", settings | changes)
    assert get_held_out(child).overlap == {"training_overlap": 0.5}
    description = inputs.Inputs(
        checked(
            pretrax.get_config(child, {"data.valid": settings["data.train"], "data.test": None})
        )
    ).describe()
    assert "Overlap of valid with the text of train.init_from: 100.00%." in description
    shutil.rmtree(parent)
    assert get_held_out(child).overlap["training_overlap"] is None
    overlap = get_held_out(child, changes["data.train"]).overlap
    assert overlap["training_overlap"] == 1
    assert "train.init_from (parent)" in overlap["training_overlap_unknown"]


@pytest.mark.parametrize(("part", "split"), [("valid", "dev"), ("test", "test")])
def test_a_given_part_is_checked_against_its_fingerprint(tmp_path, settings, part, split):
    write_documents(tmp_path / "valid.jsonl", [30, 31, 33])  # the last is also a test document
    run = random_run(tmp_path / "run", settings)
    store, name = get_held_out(run, split=split).store
    assert (len(store.documents) - 1, name) == ({"valid": 2, "test": 3}[part], split)
    write_documents(tmp_path / f"{part}.jsonl", [50, 51])
    with pytest.raises(PretraxError, match=rf"data\.{part} .* has changed since this run"):
        get_held_out(run, split=split).store  # noqa: B018


def test_the_rows_of_fine_tuning_count(tmp_path, settings):
    rows = [{"text": generate_document(seed), "label": seed % 2} for seed in range(300, 320)]
    task = write_rows(tmp_path / "task.jsonl", rows)
    source = StoredRun(random_run(tmp_path / "parent", settings))
    tuning = FineTuning(source, task, 1, {}, "utf-8", {}, task_settings)
    run = save_random_weights(tmp_path / "tuned", tuning.config, tuning)
    tuning.record.write(run)
    text = write_documents(tmp_path / "text.jsonl", [0, 300, 400, 401])
    assert get_held_out(run, text).overlap == {"training_overlap": 0.5}
    write_rows(task, rows[10:])
    assert "task.jsonl" in get_held_out(run, text).overlap["training_overlap_unknown"]


def test_a_run_that_trained_on_copies_resumes_and_is_labelled(tmp_path, settings, monkeypatch):
    write_documents(tmp_path / "test.jsonl", [0, 200])
    with monkeypatch.context() as patch:  # as a run of format 1 was prepared
        patch.setattr(inputs, "prepare", lambda data, *_: prepare(data, remove_copies=False))
        run = RunFolder(random_run(tmp_path / "run", settings))
    config = checked(pretrax.get_config(run.path))
    assert inputs.Inputs(config, run).fingerprints() == run.read()[1].text
    assert inputs.Inputs(config).fingerprints()["data.train"] != run.read()[1].text["data.train"]
    assert get_held_out(run.path).overlap == {"training_overlap": 0.5}


def test_a_score_on_the_training_file_is_labelled(run_of, corpus, capsys):
    assert main(["evaluate", str(run_of()), "word_order", "--text", corpus["data.train"]]) == 0
    assert "100.0% trained on" in capsys.readouterr().out


def test_retrieval_has_the_same_items_for_any_markers_and_length():
    documents = [[list(range(1000 * n, 1000 * n + 100 + 9 * n))] for n in range(1, 30)]
    store = TokenStore.from_ids(documents, eos=0)

    def record_passages(length, marker_count):
        passages = []

        def compute_cosines(queries, answers):
            passages.extend(queries + answers)
            return np.eye(len(queries))[None]

        features = SimpleNamespace(
            room=length - marker_count,
            frame=SimpleNamespace(markers=lambda: marker_count),
            views=lambda: [View(0, "mean")],
            cosines=compute_cosines,
        )
        retrieval(features, store)
        return passages

    expected = record_passages(length=128, marker_count=2)
    for marker_count in (0, 1, 2):
        assert record_passages(64, marker_count) == [passage[:62] for passage in expected]
