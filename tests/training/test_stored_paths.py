"""A run finds its inputs from any working directory, and after it has moved with them."""

import shutil

import pytest
from support import SMALL_RUN, random_run, scramble, write_stories

import pretrax
from pretrax.api import checked
from pretrax.training import resuming
from pretrax.training.run_folder import RunFolder
from pretrax.training.stored_paths import make_paths_absolute

RELATIVE = SMALL_RUN | {"data.train": "train-*.jsonl", "data.valid": "valid.jsonl"}


def create_project(directory, seed):
    directory.mkdir()
    write_stories(directory / "train-0.jsonl", documents=60, seed=seed)
    write_stories(directory / "valid.jsonl", documents=5, seed=seed + 1)
    return directory


def score_likelihood(run):
    return [score["value"] for score in pretrax.evaluate(run, "likelihood")]


def test_scores_do_not_depend_on_the_working_directory(tmp_path, monkeypatch):
    project = create_project(tmp_path / "project [1]", seed=0)
    monkeypatch.chdir(project)
    random_run(project / "run", RELATIVE)
    expected = score_likelihood("run")

    monkeypatch.chdir(create_project(tmp_path / "other", seed=10))
    assert score_likelihood(project / "run") == expected
    project = project.rename(tmp_path / "renamed")
    assert score_likelihood(project / "run") == expected
    assert pretrax.get_config(project / "run").data.train == str(project / "train-*.jsonl")


def test_only_names_of_files_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(create_project(tmp_path / "project", seed=0))
    (tmp_path / "project" / "bpe").mkdir()
    data = {"train": [["valid.jsonl", 2.0], ["tfds:lm1b", 1.0]], "tokenizer": "bpe", "test": None}
    others = {"objective": {"name": "clm"}, "train": {"init_from": "gs://bucket/run"}}
    groups = make_paths_absolute({"data": data} | others)
    data["train"][0][0] = str(tmp_path / "project" / "valid.jsonl")
    assert groups == {"data": data} | others


def test_initial_weights_are_compared_by_content(tmp_path, corpus):
    def get_config(source):
        return checked(pretrax.get_config("modern", corpus | {"train.init_from": str(source)}))

    source = random_run(tmp_path / "source", corpus)
    run = RunFolder(tmp_path / "run")
    pretrax.train(get_config(source).to_dict(), run.path)
    copy = shutil.copytree(source, tmp_path / "copy")
    assert resuming.check_settings(run, get_config(copy), extend=False) is False

    scramble(copy)
    with pytest.raises(pretrax.PretraxError, match=r"train\.init_from was"):
        resuming.check_settings(run, get_config(copy), extend=False)
    scramble(source)
    with pytest.raises(pretrax.PretraxError, match="started from other weights"):
        pretrax.train(get_config(source).to_dict(), run.path)
