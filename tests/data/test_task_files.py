import json

import pytest

from pretrax import PretraxError
from pretrax.data.tasks.columns import Columns
from pretrax.data.tasks.files import read_texts, split_files
from pretrax.data.tasks.labels import label_set
from pretrax.data.tasks.splits import TaskData


@pytest.fixture
def read(tmp_path):
    def read(name, content, **columns):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_bytes(text.encode())
        data = TaskData.read(split_files(tmp_path / name), Columns(columns), "utf-8")
        return data.kind, [(item.texts, item.target) for item in data.splits["train"]]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"Yes, it ""works""",1\nNo,0\n'),
        ("a.CSV", '\ufeffReviews;\r\n;\r\n Label ;TEXT\r\n1;"Yes, it ""works"""\r\n;\r\n0 ;No'),
        ("a.tsv", 'text\tlabel\nYes, it "works"\t1\n\nNo\t0\n'),
        ("a.tsv", 'id\tsentence\tlabel\n7\t"Yes, it ""works"""\t1.0\n8\tNo\t0.0\n'),
        ("a.jsonl", [{"text": 'Yes, it "works"', "label": 1}, {"Label": "0", "Text": "No"}]),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(read, name, content):
    assert read(name, content) == ("classification", [(('Yes, it "works"',), "1"), (("No",), "0")])


CHAT = [
    {"role": r, "content": c}
    for r, c in [
        ("system", "S"),
        ("user", "U"),
        ("assistant", "A"),
        ("user", "V"),
        ("assistant", "B"),
    ]
]


@pytest.mark.parametrize(
    ("name", "content", "kind", "items"),
    [
        ("a.csv", "text_a;text_b;score\nx;y;4,5", "regression", [(("x", "y"), 4.5)]),
        ("a.csv", "tokens,tags\na b,X Y", "tagging", [(("a", "b"), ("X", "Y"))]),
        ("a.tsv", "tokens\ttags\n['a b']\t[\"X\"]", "tagging", [(("a b",), ("X",))]),
        ("a.csv", "good,bad\nx,y", "minimal_pairs", [(("x", "y"), None)]),
        ("a.csv", "question,B,A,answer\nq,y,x,b", "choice", [(("q", "x", "y"), 1)]),
        ("a.csv", "prompt,option1,option2,label\nq,x,y,2", "choice", [(("q", "x", "y"), 1)]),
        ("a.csv", "question,a,b,c,label\nq,7,8,,0.0", "choice", [(("q", "7", "8"), 0)]),
        (
            "a.jsonl",
            [{"text": "q", "choices": [7, 8], "label": 8}],
            "choice",
            [(("q", "7", "8"), 1)],
        ),
        ("a.csv", "tokens,tags\n['a' \"b' 'c\"],[1 2]", "tagging", [(("a", "b' 'c"), ("1", "2"))]),
        ("a.csv", "sentence,question,label\ns,q,1", "classification", [(("q", "s"), "1")]),
        ("a.csv", "text;score\nx;1,250\ny;0,5", "regression", [(("x",), 1.25), (("y",), 0.5)]),
        (
            "a.csv",
            "context,question,answer\n1912 12,q,12",
            "spans",
            [(("q", "1912 12"), ((5, "12"),))],
        ),
        (
            "a.jsonl",
            [{"context": "ab ab", "question": "q", "answers": [{"text": "ab", "answer_start": 3}]}],
            "spans",
            [(("q", "ab ab"), ((3, "ab"),))],
        ),
        (
            "a.csv",
            "context,question,answer,answer_start\nab ab,q,ab,4",
            "spans",
            [(("q", "ab ab"), ((3, "ab"),))],
        ),
        (
            "a.jsonl",
            [
                {
                    "context": "a b",
                    "question": "q",
                    "answers": {"text": ["b", "a b"], "answer_start": [2, 0]},
                }
            ],
            "spans",
            [(("q", "a b"), ((2, "b"), (0, "a b")))],
        ),
        ("a.csv", "Text A,Text-B,Score\na,b,2.5", "regression", [(("a", "b"), 2.5)]),
        ("a.csv", "Sentence 1,Sentence 2,Gold label\na,b,x", "classification", [(("a", "b"), "x")]),
        ("a.csv", "instruction,input,output\np,i,r", "responses", [(("p\ni",), "r")]),
        (
            "a.jsonl",
            [{"messages": CHAT}],
            "responses",
            [(("System: S\nUser: U\nAssistant:", "A", "User: V\nAssistant:"), "B")],
        ),
    ],
)
def test_the_columns_give_the_kind(read, name, content, kind, items):
    assert read(name, content) == (kind, items)


def test_a_named_column_leaves_its_usual_role(read):
    content = "Review,label\ngood,4.5\n"
    assert read("a.csv", content, text="review", score="label") == (
        "regression",
        [(("good",), 4.5)],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("review,stars\nx,1", "'review', 'stars'.*--column"),
        ("text,label\nx,1\n,0", "line 3 has an empty text"),
        ("text,label\nx,1\ny, z,0", "line 3 has 3 cells"),
        ("text,score\nx,high", "line 2.*not a number"),
        ("tokens,tags\na b,X", "line 2 has 2 tokens but 1 tags"),
        ("context,question,answer\nab,q,c", "line 2.*not in its context"),
        ("question,a,b,label\nq,x,y,1", "from 0 or as a number from 1"),
        ("question,a,b,label\nq,2,3,2", "its text or as a number from 1"),
        ("text;score\nx;1,250\ny;980", "line 2.*thousands"),
        ("text,category,score\nx,a,1", "both a label and a score"),
        ("review,mood\nfine,good", "line 2 has the columns 'review', 'mood'"),
        ("question,a,b,label\nq,x,y,A\nr,x,y,C", "line 3.*none of its choices"),
        ("text,label\n", "no rows"),
        ("text,label,label\nx,1,0", "two columns called"),
    ],
)
def test_a_fault_is_named_with_its_row(read, content, message):
    with pytest.raises(PretraxError, match=message):
        read("a.csv", content)


@pytest.mark.parametrize(
    ("train", "dev", "message"),
    [
        ("ab", "abc", r"dev.csv, line 4 has the label 'c', which no training row has"),
        ("abA", "a", r"train.csv, line 4 has the label 'A'.*line 2"),
        (["1", "2.5"], "1", "--column score="),
        ("aa", "a", "1 different labels"),
    ],
)
def test_labels_that_cannot_be_right_are_refused(tmp_path, train, dev, message):
    for split, labels in {"train": train, "dev": dev}.items():
        (tmp_path / f"{split}.csv").write_text("text,label\n" + "".join(f"x,{a}\n" for a in labels))
    splits = TaskData.read(split_files(tmp_path), Columns(), "utf-8").splits
    with pytest.raises(PretraxError, match=message):
        label_set(splits["train"], splits["dev"])


def test_rows_with_one_text_are_held_out_together(tmp_path):
    rows = "".join(f"p{i // 3},h{i},{i % 2}\n" for i in range(300))
    (tmp_path / "a.csv").write_text(f"premise,hypothesis,label\n{rows}")
    splits = TaskData.read(split_files(tmp_path), Columns(), "utf-8").with_dev(0.1).splits
    train, dev = ({item.texts[0] for item in splits[name]} for name in ("train", "dev"))
    assert (len(train), len(dev), train & dev) == (90, 10, set())


def test_named_columns_decide_between_kinds(read):
    rows = [{"text": "a", "tokens": ["a"], "tags": ["X"], "intent": "ask"}]
    assert read("a.jsonl", rows, label="intent") == ("classification", [(("a",), "ask")])


def test_a_text_that_looks_like_a_header_is_a_row(tmp_path):
    lines = ["fine film", "awful stuff", "Text, call or mail", "awful"]
    (tmp_path / "a.csv").write_text("\n".join(["text", *lines]))
    assert read_texts(tmp_path / "a.csv", Columns(), "utf-8") == lines


def test_rare_labels_stay_in_training_and_what_is_odd_is_noted(tmp_path):
    rows = "".join(f"t{i},{i if i % 2 else 'even'},{i}\n" for i in range(100))
    (tmp_path / "train.csv").write_text(f"text,label,id\n{rows}")
    (tmp_path / "test.csv").write_text("text,id\nt,1")
    data = TaskData.read(split_files(tmp_path), Columns(), "utf-8").with_dev(0.3)
    assert {item.target for item in data.splits["dev"]} == {"even"}
    assert {split: len(items) for split, items in data.splits.items()}.keys() == {"train", "dev"}
    assert len(data.splits["train"] + data.splits["dev"]) == 100
    assert "Not used: 'id'" in data.notes[0] and "no labels" in data.notes[1]


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("a.txt", "word1\tword2\tPOS\tSimLex999\nold\tnew\tA\t1.58\n", "word_similarity"),
        ("a.tsv", "# A set\n# Word 1\tWord 2\tHuman (mean)\nold\tnew\t1.58\n", "word_similarity"),
        ("a.txt", ": opposites\nold new up down\n", "analogies"),
        ("a.csv", "a,b,c,d,category\nold,new,up,down,opposites\n", "analogies"),
    ],
)
def test_lists_of_words_as_they_are_published(tmp_path, name, text, kind):
    (tmp_path / name).write_text(text)
    data = TaskData.read({"train": tmp_path / name}, Columns(), "utf-8")
    expected = (
        (("old", "new", "up", "down"), "opposites")
        if kind == "analogies"
        else (("old", "new"), 1.58)
    )
    assert (data.kind, [item[1:3] for item in data.splits["train"]]) == (kind, [expected])


@pytest.mark.parametrize("names", [list("abcd"), [f"choice{n}" for n in range(1, 5)]])
def test_four_choices_with_a_label_are_no_analogy(names):
    assert Columns().kind(("here", dict.fromkeys([*names, "label"], "x"))) == "choice"
