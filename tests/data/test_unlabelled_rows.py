"""Values that mean "no label", and the same values as real labels."""

import pytest
from support import write_rows

from pretrax import PretraxError
from pretrax.data.tasks.columns import Columns
from pretrax.data.tasks.directories import split_files
from pretrax.data.tasks.options import TaskOptions, TunedTask
from pretrax.data.tasks.splits import TaskData


def read_rows(directory, unlabelled=None, tuned=None, **splits):
    for split, rows in splits.items():
        write_rows(directory / f"{split}.jsonl", rows)
    options = TaskOptions(unlabelled=unlabelled)
    return TaskData.read(split_files(directory), Columns(), "utf-8", options, tuned)


def create_rows(targets, column="label"):
    return [{"text": f"row {index}", column: target} for index, target in enumerate(targets)]


def get_targets(data, split="train"):
    return [item.target for item in data.splits[split]]


@pytest.mark.parametrize(
    ("column", "labels", "marker"),
    [
        ("label", ["entailment", "neutral"], "-"),
        ("label", ["yes", "no"], -1),
        *(("label", ["0", "1", "2"], marker) for marker in (-1, "-1.0", -100, None, "", "NA")),
        *(("label", ["0", "1", "2"], marker) for marker in ("-1.000e+00", "\u22121")),
        ("label", ["0", "1"], -100),
        *(("label", ["0", "1"], marker) for marker in ("<NA>", "None")),
        *(("score", [0.5, 2.5], marker) for marker in ("<NA>", "None")),
        ("label", ["yes", "no"], "<NA>"),
        *(("score", [0.0, 2.5, 5.0], marker) for marker in (-1.0, None, "nan", "-")),
        ("score", [-0.5, 0.5], -100),
    ],
)
def test_marked_rows_are_left_out_and_counted(tmp_path, column, labels, marker):
    data = read_rows(tmp_path, train=create_rows([*labels * 3, marker], column))
    assert get_targets(data) == labels * 3
    assert data.unlabelled_counts == {"train": 1}
    assert "left out: 1 in train.jsonl" in data.notes[-1]


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        ("label", ["-1", *["1"] * 20]),
        ("label", ["-1", "0", "1"]),
        ("label", ["-2", "-1", *["0", "1", "2"] * 5]),
        ("label", ["-", *["+", "0"] * 5]),
        ("label", ["NA", "founder", "spouse"]),
        ("label", ["none", *["red", "blue"] * 5]),
        ("score", [-1.0, *[-0.5, 0.0, 1.0] * 5]),
    ],
)
def test_real_labels_are_kept(tmp_path, column, labels):
    assert get_targets(read_rows(tmp_path, train=create_rows(labels, column))) == labels


@pytest.mark.parametrize(
    ("column", "labels", "value"),
    [("label", ["0", "1"], "-1"), ("label", ["a", "b"], "N/A"), ("score", [0, 1, 2], -1)],
)
def test_ambiguous_value_needs_an_option(tmp_path, column, labels, value):
    rows = create_rows([*labels * 5, value], column)
    with pytest.raises(PretraxError, match=f"line {len(rows)} has .*--unlabelled={value}"):
        read_rows(tmp_path, train=rows)
    assert get_targets(read_rows(tmp_path, unlabelled=value)) == labels * 5
    assert get_targets(read_rows(tmp_path, unlabelled="none")) == [*labels * 5, value]


@pytest.mark.parametrize("labels", [[-1, 0, 1, 2], [*range(-1, 10)] * 10])
def test_minus_one_as_frequent_as_a_class_needs_an_option(tmp_path, labels):
    with pytest.raises(PretraxError, match="--unlabelled=-1"):
        read_rows(tmp_path, train=create_rows(labels))
    data = read_rows(tmp_path, test=create_rows([-1] * 10))
    assert get_targets(data) == [str(label) for label in labels if label != -1]


@pytest.mark.parametrize(
    ("labels", "expected"), [("01", ["0", "1"]), (["-1", "0"], ["0", "1", "-1"])]
)
def test_a_tuned_runs_labels_decide(tmp_path, labels, expected):
    tuned = TunedTask("classification", tuple(labels), None)
    assert get_targets(read_rows(tmp_path, tuned=tuned, train=create_rows([0, 1, -1]))) == expected


QUESTION = {"question": "q", "choices": ["x", "y"]}
PASSAGE = {"question": "q", "context": "x y"}
WORDS = {"tokens": ["x", "y"]}


@pytest.mark.parametrize(
    ("training", "test"),
    [
        (create_rows([0, 1]), create_rows([-1])),
        (create_rows([-1, 0, 1]), create_rows([-1] * 10)),
        (create_rows([0, 1]), [{"text": "x"}]),
        (create_rows([0.5, 4], "score"), create_rows([-1.0], "score")),
        (create_rows([-2.5, 4], "score"), create_rows([-1.0] * 10, "score")),
        ([QUESTION | {"label": 0}], [QUESTION | {"label": -1}, QUESTION | {"label": ""}]),
        ([WORDS | {"tags": [0, 1]}], [WORDS | {"tags": [-1, -1]}, WORDS | {"tags": []}]),
        ([PASSAGE | {"answer": "x"}], [PASSAGE | {"answers": {"text": [], "answer_start": []}}]),
        (
            [PASSAGE | {"answer": "x"}],
            [PASSAGE | {"answers": {"text": [""], "answer_start": [-1]}}],
        ),
        ([{"prompt": "p", "response": "r"}], [{"prompt": "q", "response": None}]),
    ],
)
def test_split_without_labels_is_set_aside(tmp_path, training, test):
    data = read_rows(tmp_path, train=training, test=test)
    assert {split: len(items) for split, items in data.splits.items()} == {"train": len(training)}
    assert data.unlabelled_splits == ("test",)


def test_file_without_labels_cannot_be_scored(tmp_path):
    with pytest.raises(PretraxError, match=r"has no labels \('-1'.*pretrax predict"):
        read_rows(tmp_path, train=create_rows([-1, -1]))


def test_dev_file_with_another_label_column_is_refused(tmp_path):
    with pytest.raises(PretraxError, match=r"dev\.jsonl, line 1 has no label column"):
        read_rows(tmp_path, train=create_rows("ab"), dev=create_rows("ab", "mood"))


def test_untagged_words_stay_in_their_sentence(tmp_path):
    data = read_rows(tmp_path, train=[{"tokens": list("abc"), "tags": [0, -100, 1]}])
    assert data.splits["train"][0][1:3] == (("a", "b", "c"), ("0", None, "1"))


def test_minus_one_can_be_the_text_of_a_choice(tmp_path):
    row = {"question": "0 - 1", "choices": ["7", "-1"], "answer": "-1"}
    assert get_targets(read_rows(tmp_path, train=[row])) == [1]
