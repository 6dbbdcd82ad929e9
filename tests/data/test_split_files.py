"""The validation and test files of a directory, glob or archive are not training data."""

import glob
import json
import shutil
from collections import Counter

import pytest

from pretrax.data.settings import DataSettings
from pretrax.data.sources import Source
from pretrax.errors import PretraxError


def create_files(directory, names):
    """Write files whose only document is their own name."""
    for name in names:
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"text": name}) if name.endswith(".jsonl") else name)


def read_names(source, part="train", **values):
    found = Source.find(str(source), part, DataSettings(**values))
    return sorted(piece.text for piece in found.pieces(Counter()))


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("train.jsonl", "test.jsonl validation.jsonl"),
        ("news.jsonl", "Test.TXT val_03.jsonl reviews_test.jsonl dev/a.txt en/test/0.jsonl"),
        ("wiki.train.txt", "wiki.valid.txt wiki.test.txt"),
        ("data/train-00000-of-00002.jsonl", "data/test-00000-of-00001.jsonl"),
        ("c4-train.00000-of-01024.jsonl", "c4-validation.00000-of-00008.jsonl"),
        ("TinyStories-train.txt", "TinyStories-valid.txt"),
        ("training-monolingual/a.txt", "heldout-monolingual/a.txt"),
        ("a.txt", "newstest2014.txt test_set.txt held-out.txt"),
        ("corpus.txt", "corpus_valid.txt corpus_test.txt"),
        ("corpus.txt", "corpus_valid.txt"),
        ("books.txt", "corpus_valid.txt corpus_test.txt"),
        ("eng.train.txt", "eng.testa.txt eng.testb.txt"),
        ("TinyStories-train.txt", "TinyStoriesV2-GPT4-valid.txt"),
    ],
)
def test_split_files_are_left_out_counted_and_named(tmp_path, capsys, training, held_out):
    names = held_out.split()
    create_files(tmp_path, [training, *names])
    skipped = Counter()
    pieces = Source.find(str(tmp_path), "train", DataSettings()).pieces(skipped)
    assert [piece.text for piece in pieces] == [training]
    assert +skipped == {"files of other splits": len(names)}
    assert names[0] in capsys.readouterr().err
    assert read_names(tmp_path / "**" / "*.*") == [training]
    assert read_names(tmp_path, include_split_files=True) == sorted([training, *names])


def test_names_that_only_contain_a_splits_word_are_training_data(tmp_path):
    names = """latest.txt test_cricket.txt turing_test.txt train_journeys.txt contest.jsonl
    devices.jsonl software_development.jsonl evaluation.txt dev/index.md test.md tests/test_a.py"""
    create_files(tmp_path / "test", names.split())
    assert read_names(tmp_path / "test" / "**") == sorted(names.split())


def test_unknown_extensions_are_splits_beside_their_training_file(tmp_path):
    create_files(tmp_path, ["wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"])
    assert read_names(tmp_path / "*.raw") == ["wiki.train.raw"]
    assert read_names(tmp_path, format="text") == ["wiki.train.raw"]


def test_a_split_that_the_source_spells_out_is_read(tmp_path):
    create_files(tmp_path, ["train.jsonl", "test-0.jsonl", "dev/a.txt"])
    assert read_names(tmp_path / "test-0.jsonl") == ["test-0.jsonl"]
    assert read_names(tmp_path / "test-*.jsonl") == ["test-0.jsonl"]
    assert read_names(tmp_path / "dev") == ["dev/a.txt"]


@pytest.mark.parametrize("is_archive", [False, True])
def test_each_setting_takes_its_own_split(tmp_path, is_archive):
    source = tmp_path / "corpus"
    create_files(source, ["train.jsonl", "dev.jsonl", "test.jsonl"])
    if is_archive:
        source = shutil.make_archive(source, "zip", source)
    assert read_names(source, "train") == ["train.jsonl"]
    assert read_names(source, "valid") == ["dev.jsonl"]
    assert read_names(source, "test") == ["test.jsonl"]


@pytest.mark.parametrize(
    ("valid", "test"),
    [
        ("validation.jsonl", "test.jsonl"),
        ("heldout/validation.jsonl", "heldout/test.jsonl"),
        ("eng.testa.txt", "eng.testb.txt"),
        ("news.jsonl", "test.jsonl"),
    ],
)
def test_valid_and_test_share_no_file_of_a_held_out_source(tmp_path, valid, test):
    create_files(tmp_path, [valid, test])
    values = {"valid": str(tmp_path), "test": f"{tmp_path}/"}
    assert read_names(tmp_path, "valid", **values) == [valid]
    assert read_names(tmp_path, "test", **values) == [test]


def test_valid_cannot_take_the_only_file_of_test(tmp_path):
    create_files(tmp_path, ["test.jsonl"])
    assert read_names(tmp_path, "valid") == ["test.jsonl"]
    with pytest.raises(PretraxError, match=r"no valid file, and data\.test reads"):
        read_names(tmp_path, "valid", test=str(tmp_path))


@pytest.mark.parametrize(
    "names",
    [
        "Turing_test.txt Turing.txt Bullet_train.txt Cat.txt Dog.txt Oak.txt Zinc.txt",
        "parser_test.go parser.go",
    ],
)
def test_documents_with_a_split_word_are_kept_and_named(tmp_path, capsys, names):
    create_files(tmp_path, names.split())
    assert read_names(tmp_path / "*") == sorted(names.split())
    assert f"are trained on: '{names.split()[0]}'" in " ".join(capsys.readouterr().err.split())


def test_a_held_out_source_names_the_files_that_it_leaves_out(tmp_path, capsys):
    create_files(tmp_path, ["news.jsonl", "valid.jsonl"])
    assert read_names(tmp_path, "valid") == ["valid.jsonl"]
    assert "news.jsonl" in capsys.readouterr().err
    assert read_names(tmp_path, "valid", train=tmp_path) == ["valid.jsonl"]
    with pytest.raises(PretraxError, match="no test file"):
        read_names(tmp_path, "test", train=tmp_path)


def test_a_training_source_of_only_held_out_files_is_refused(tmp_path):
    create_files(tmp_path, ["test.jsonl", "validation.jsonl"])
    with pytest.raises(PretraxError, match=r"only validation and test.*include_split_files"):
        read_names(tmp_path)


def test_an_escaped_directory_above_the_wildcard_names_no_split(tmp_path):
    directory = tmp_path / "test [old]"
    create_files(directory, ["train.jsonl", "test.jsonl"])
    assert read_names(glob.escape(f"{directory}/") + "*.jsonl") == ["train.jsonl"]
