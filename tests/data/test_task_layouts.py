"""Task files in the layouts that datasets are published in."""

import json

import pyarrow
import pytest
from pyarrow import ipc, parquet

from pretrax import PretraxError
from pretrax.data.tasks.columns import Columns
from pretrax.data.tasks.directories import list_shards, split_files
from pretrax.data.tasks.files import read_texts
from pretrax.data.tasks.options import TaskOptions
from pretrax.data.tasks.splits import TaskData


def read_task(path, content=None, columns=None, **options):
    if content is not None:
        path.write_text(content)
    return TaskData.read(split_files(path), Columns(columns or {}), "utf-8", TaskOptions(**options))


def get_rows(data, split="train"):
    return [(item.texts, item.target) for item in data.splits[split]]


COLA = 'gj04\t1\t\t"Go," said Kim.\ngj04\t0\t*\tKim "went go.\n'
COLA_ROWS = [(('"Go," said Kim.',), "1"), (('Kim "went go.',), "0")]
CONLL = (
    "-DOCSTART- -X- -X- O\n\nAda NNP B-NP B-PER\n# # O O\n\n\n-DOCSTART- -X- -X- O\n\nRun VB O O"
)
CONLLU = "\n".join(
    [
        "# sent_id = 1",
        "# text = del mar",
        "1-2\tdel\t_\t_\t_\t_\t_\t_\t_\t_",
        "1\tde\tde\tADP\tIN\t_\t3\tcase\t_\t_",
        "2\tel\tel\tDET\tDT\t_\t3\tdet\t_\t_",
        "2.1\tes\tser\tAUX\t_\t_\t_\t_\t_\t_",
        "3\tmar\tmar\tNOUN\t_\t_\t0\troot\t_\t_",
    ]
)
SPANISH = ("de", "el", "mar")
WORD_PAIRS = [(("old", "new"), 1.5), (("cat", "dog"), 7.0)]


@pytest.mark.parametrize(
    ("name", "content", "columns", "expected"),
    [
        ("a.tsv", COLA, {}, COLA_ROWS),
        ("a.tsv", COLA, {"text": "4", "label": "#2"}, COLA_ROWS),
        ("a.csv", '3,"x, y"\n1,z', {"text": 2, "label": 1}, [(("x, y",), "3"), (("z",), "1")]),
        (
            "a.txt",
            "x\tclass\ny\tclass",
            {"text": 1, "label": 2},
            [(("x",), "class"), (("y",), "class")],
        ),
        ("a.csv", "review,label\nx,a\ny,b", {"text": 1}, [(("x",), "a"), (("y",), "b")]),
        ("a.csv", "0,1\nx,a\ny,b", {"text": 0, "label": 1}, [(("x",), "a"), (("y",), "b")]),
        (
            "mrpc.tsv",
            '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t" Yes , " he said\tb\n',
            {},
            [(('" Yes , " he said', "b"), "1")],
        ),
        (
            "qqp.tsv",
            "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t1\t2\ta\tb\t0",
            {},
            [(("a", "b"), "0")],
        ),
        (
            "snli.txt",
            "gold_label\tsentence1_parse\tsentence1\tsentence2\tlabel1\nneutral\t(a)\ta\tb\tx",
            {},
            [(("a", "b"), "neutral")],
        ),
        ("a.txt", CONLL, {}, [(("Ada", "#"), ("B-PER", "O")), (("Run",), ("O",))]),
        ("eng.train", CONLL, {"tags": 2}, [(("Ada", "#"), ("NNP", "#")), (("Run",), ("VB",))]),
        (
            "a.tsv",
            "Ada\tB-PER\nran\tO\n\t\nHi\tO",
            {},
            [(("Ada", "ran"), ("B-PER", "O")), (("Hi",), ("O",))],
        ),
        ("a.txt", "Ada NNP\nran VBD\n", {"tags": 2}, [(("Ada", "ran"), ("NNP", "VBD"))]),
        ("a.conllu", CONLLU, {}, [(SPANISH, ("ADP", "DET", "NOUN"))]),
        ("a.txt", CONLLU, {"tags": "xpos"}, [(SPANISH, ("IN", "DT", None))]),
        (
            "a.txt",
            "# A title\n# Word 1\tWord 2\tHuman (mean)\nold\tnew\t1.5\ncat\tdog\t7",
            {},
            WORD_PAIRS,
        ),
        ("men_dataset", "old new 1.500000\ncat dog 7.000000\n", {}, WORD_PAIRS),
        ("a.csv", "old,new,1.5\ncat,dog,7\n", {}, WORD_PAIRS),
        ("rw.txt", "# Rare words\nold\tnew\t1.50\t1\t2\t\ncat\tdog\t7\t7\n", {}, WORD_PAIRS),
        ("a.txt", "// Title\n: size\na b c d\n", {}, [(tuple("abcd"), "size")]),
        (
            "arc.jsonl",
            '{"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, '
            '"answerKey": "2"}',
            {},
            [(("q", "x", "y"), 1)],
        ),
        ("a.json", '[\n{"instruction": "p", "input": "", "output": "r"}\n]', {}, [(("p",), "r")]),
    ],
)
def test_published_layout_is_read(tmp_path, name, content, columns, expected):
    assert get_rows(read_task(tmp_path / name, content, columns)) == expected


@pytest.mark.parametrize("indent", [None, 1])
def test_squad_has_a_row_for_each_question(tmp_path, indent):
    questions = [
        {"question": "Who?", "answers": [{"text": "Ada", "answer_start": 0}], "id": "a"},
        {
            "question": "Why?",
            "answers": [],
            "plausible_answers": [{"text": "ran", "answer_start": 4}],
            "is_impossible": True,
        },
    ]
    article = {"title": "T", "paragraphs": [{"context": "Ada ran.", "qas": questions}]}
    content = json.dumps({"version": "v2.0", "data": [article]}, indent=indent)
    data = read_task(tmp_path / "squad.json", content)
    assert data.kind == "spans"
    assert get_rows(data) == [(("Who?", "Ada ran."), ((0, "Ada"),)), (("Why?", "Ada ran."), ())]


def test_ambiguous_header_needs_an_option(tmp_path):
    arguments = tmp_path / "a.csv", "Review,Mood\nx,a\ny,a", {"text": 1, "label": 2}
    with pytest.raises(PretraxError, match=r"line 1 could be a header or data.*--no-header"):
        read_task(*arguments)
    assert len(get_rows(read_task(*arguments, header=True))) == 2
    assert len(get_rows(read_task(*arguments, header=False))) == 3


@pytest.mark.parametrize(
    ("name", "content", "format_name", "expected"),
    [
        ("a.data", '{"text": "x", "label": "a"}', "jsonl", (("x",), "a")),
        ("a.txt", '{"text": "x", "label": "a"}', "jsonl", (("x",), "a")),
        ("a.txt", "Ada NOUN\nran VERB", "conll", (("Ada", "ran"), ("NOUN", "VERB"))),
        ("a.txt", "a b c d", "analogies", (tuple("abcd"), None)),
    ],
)
def test_unknown_format_is_asked_for(tmp_path, name, content, format_name, expected):
    with pytest.raises(PretraxError, match="--format"):
        read_task(tmp_path / name, content)
    assert get_rows(read_task(tmp_path / name, format=format_name)) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "Ada NNP B-PER\nran O", "line 2 has 2 columns, and 3"),
        ("a.txt", ": size\na b c d e", "line 2 has 5 words"),
    ],
)
def test_malformed_line_is_named(tmp_path, name, content, message):
    with pytest.raises(PretraxError, match=message):
        read_task(tmp_path / name, content)


def test_texts_to_embed_are_not_word_lists(tmp_path):
    (tmp_path / "a.txt").write_text("room number 5\ngate number 7\n")
    assert read_texts(tmp_path / "a.txt", Columns(), "utf-8") == ["room number 5", "gate number 7"]


def test_cola_test_file_has_its_own_header(tmp_path):
    (tmp_path / "train.tsv").write_text(COLA)
    (tmp_path / "test.tsv").write_text("index\tsentence\n0\tKim went.\n")
    data = read_task(tmp_path, columns={"text": 4, "label": 2})
    assert get_rows(data) == COLA_ROWS
    assert data.unlabelled_splits == ("test",)


def create_files(directory, names):
    for name in names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize(
    ("training", "dev", "others"),
    [
        ("train.parquet", "validation.parquet", "README.md"),
        ("train.csv", "dev.csv", "train_old.csv test_predictions.csv test.txt"),
        ("reviews_train.csv", "dev.csv", ""),
        ("train.tsv", "dev_matched.tsv", "dev_mismatched.tsv"),
        (
            "data/train-00000-of-00002-ab12.parquet data/train-00001-of-00002-cd34.parquet",
            "data/validation_matched-00000-of-00001.parquet",
            "README.md dataset_infos.json data/validation_mismatched-00000-of-00001.parquet",
        ),
        ("train/0000.parquet train/0001.parquet", "validation/0000.parquet", ""),
        ("train/data-00000-of-00001.arrow", "dev/a.arrow", "dataset_dict.json train/state.json"),
        ("snli_1.0_train.jsonl", "snli_1.0_dev.jsonl", "snli_1.0_train.txt README.txt"),
        ("train-v2.0.json", "dev-v2.0.json", ""),
        ("en_ewt-ud-train.conllu", "en_ewt-ud-dev.conllu", "en_ewt-ud-train.txt"),
        ("eng.train", "eng.testa", ""),
        ("train.txt.gz", "valid.txt.gz", "labels.txt"),
    ],
)
def test_directory_layout_gives_splits(tmp_path, training, dev, others):
    create_files(tmp_path, f"{training} {dev} {others}")
    actual = {
        split: " ".join(str(shard.relative_to(tmp_path)) for shard in list_shards(path))
        for split, path in split_files(tmp_path).items()
    }
    assert actual == {"train": training, "dev": dev}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train-00000-of-00002.parquet", "one of 2 train shards"),
        ("train.csv train.jsonl", "both train files"),
        ("train-00000-of-00001.parquet train.csv", "both train files"),
        ("train_r1.jsonl train_r2.jsonl", "several datasets"),
        ("cola/train.csv rte/train.csv", "It has 'cola', 'rte'"),
    ],
)
def test_ambiguous_directory_is_refused(tmp_path, names, message):
    create_files(tmp_path, names)
    with pytest.raises(PretraxError, match=message):
        split_files(tmp_path)


def test_parquet_shards_are_joined_and_tag_ids_are_named(tmp_path):
    feature = {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["O", "B-PER"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": {"ner_tags": feature}}})}
    names = ["train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"]
    for word, name in zip("abc", names, strict=True):
        table = pyarrow.table({"tokens": [[word, "ran"]], "ner_tags": [[1, 0]]}, metadata=metadata)
        parquet.write_table(table, tmp_path / f"{name}.parquet")
    data = read_task(tmp_path)
    assert get_rows(data) == [((word, "ran"), ("B-PER", "O")) for word in "ab"]
    assert get_rows(data, "dev") == [(("c", "ran"), ("B-PER", "O"))]


@pytest.mark.parametrize("open_writer", [ipc.new_stream, ipc.new_file])
def test_arrow_tag_ids_are_named(tmp_path, open_writer):
    feature = {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["O", "B-PER"]}}
    features = {"ner_tags": feature, "gold": {"tags": feature}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    row = {"tokens": ["a", "ran"], "ner_tags": [1, 0], "gold": {"tags": [0, 1]}}
    table = pyarrow.Table.from_pylist([row], metadata=metadata)
    path = tmp_path / "train.arrow"
    with open_writer(str(path), table.schema) as writer:
        writer.write_table(table)
    assert get_rows(read_task(path)) == [(("a", "ran"), ("B-PER", "O"))]
    nested = read_task(path, columns={"tags": "gold/tags"})
    assert get_rows(nested) == [(("a", "ran"), ("O", "B-PER"))]


def test_columns_can_be_nested_fields(tmp_path):
    rows = [
        {"doc": {"id": 1, "body": {"text": "a"}}, "gold": {"label": "x"}},
        {"doc": {"id": 2, "body": {"text": "b"}}, "gold": None},
    ]
    path = tmp_path / "train.json"
    data = read_task(path, json.dumps(rows), {"text": "doc/body/text", "label": "gold/label"})
    assert get_rows(data) == [(("a",), "x")]
    assert data.unlabelled_counts == {"train": 1}
    with pytest.raises(PretraxError, match=r"no column 'doc/text'.*'doc/id'"):
        read_task(path, columns={"text": "doc/text"})
