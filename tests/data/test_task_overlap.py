"""Task splits are disjoint by content."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_rows

from pretrax.data.tasks.columns import Columns
from pretrax.data.tasks.items import Item
from pretrax.data.tasks.row_hashes import SeenRows, hash_rows
from pretrax.data.tasks.splits import TaskData, hold_out


def create_items(texts):
    return [Item("", (text,), "label") for text in texts]


@pytest.mark.parametrize(
    ("kind", "texts", "same", "different"),
    [
        ("classification", ["Caf\u00e9 au lait"], ["cafe\u0301  AU\nlait"], ["cafe au lait"]),
        ("regression", ["a b", "c"], ["A b", "c"], ["a", "b c"]),
        ("choice", ["q", "x", "y"], ["q", "y", "x"], ["x", "q", "y"]),
        ("tagging", ["a", "b"], ["A b"], ["b", "a"]),
    ],
)
def test_row_hash_follows_content(kind, texts, same, different):
    items = [Item(str(n), tuple(each), n) for n, each in enumerate([texts, same, different])]
    first, second, third = hash_rows(items, kind)
    assert first == second != third


@pytest.mark.parametrize(
    ("kind", "target", "other"), [("classification", "yes", "no"), ("regression", 1.0, 2.5)]
)
def test_reversed_pair_is_a_repeat_only_with_an_equal_target(kind, target, other):
    seen = SeenRows.from_items(kind, [Item("", ("a", "b"), target)])
    unseen = Item("", ("b", "a"), other)
    repeats = [Item("", ("B", "a"), target), Item("", ("a", "b"), other)]
    assert seen.select_unseen([*repeats, unseen], kind, "test").items == [unseen]


@given(*[st.lists(st.sampled_from("abcdef"), min_size=1)] * 3)
def test_test_rows_are_unseen_or_relabelled(training, dev, test):
    seen = SeenRows.from_items("classification", create_items(training), create_items(dev))
    scored = seen.select_unseen(create_items(test), "classification", "test")
    untrained = [text for text in test if text not in training]
    unseen = [text for text in untrained if text not in dev]
    assert scored.items == create_items(unseen or untrained or test)
    assert scored.split == ("test" if unseen else "dev" if untrained else "train")
    assert scored.details["training_overlap"] == (0 if untrained else 1)
    excluded = sum(count for name, count in scored.details.items() if name.startswith("excluded"))
    assert excluded == len(test) - len(scored.items)


def test_copies_that_differ_in_whitespace_are_held_out_together():
    texts = [f"row{space}{index}" for index in range(100) for space in (" ", "  ", "\u00a0")]
    training, dev = hold_out(create_items(texts), 0.1)
    numbers = [{item.texts[0].split()[1] for item in items} for items in (training, dev)]
    assert len(dev) == 30
    assert numbers[0].isdisjoint(numbers[1])


def test_distinct_rows_keep_the_split_of_format_1():
    items = create_items(f"Row  {index}" for index in range(100))
    assert hold_out(items, 0.1) == hold_out(items, 0.1, group_by_content=False)


@pytest.mark.parametrize(
    "fields",
    [
        {"question": "Q{}", "choices": ["x", "y"], "answer": "x"},
        {"question": "Q{}", "answer": "passage"},
        {"prompt": "Q{}", "response": "r"},
    ],
)
def test_questions_on_one_passage_are_held_out_together(tmp_path, fields):
    name = next(iter(fields))
    rows = [
        fields | {name: f"Q{index}", "context": f"passage {index // 5}"} for index in range(100)
    ]
    files = {"train": write_rows(tmp_path / "a.jsonl", rows)}
    dev = TaskData.read(files, Columns(), "utf-8").with_dev(0.1).splits["dev"]
    passages = {" ".join(item.texts).split("passage ")[1].split()[0] for item in dev}
    assert (len(dev), len(passages)) == (10, 2)
