import csv
import io
import json
import os

import pyarrow
import pytest
from corpus_tools import documents, read, whole_store, write_jsonl
from pyarrow import parquet
from xopen import xopen

from pretrax.data import readers, records
from pretrax.errors import PretraxError

TEXTS = ['She said, "go"; we went.', "A tab\tand two\nlines", "Ёж, ö и 中文"]


def delimited(delimiter):
    out = io.StringIO()
    rows = [("id", "text"), *enumerate(TEXTS)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return out.getvalue()


def parquet_bytes(**columns):
    out = io.BytesIO()
    parquet.write_table(pyarrow.table(columns), out, row_group_size=2)
    return out.getvalue()


SAMPLES = {
    ".txt": "\n\n".join(TEXTS) + "\n",
    ".jsonl": "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in TEXTS),
    ".csv": delimited(","),
    ".tsv": delimited("\t"),
}


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with xopen(path, "wb", threads=0) as file:
            file.write(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize("compression", ["", ".gz", ".bz2", ".xz", ".zst"])
@pytest.mark.parametrize("suffix", [*SAMPLES, ".parquet"])
def test_every_format_gives_the_same_documents(save, suffix, compression):
    content = SAMPLES.get(suffix) or parquet_bytes(id=[0, 1, 2], Text=TEXTS)
    assert read(save(f"a{suffix}{compression}", content), document="block") == TEXTS


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.removesuffix("\n"),
        lambda text: "\n" + text + "\n \n",
        lambda text: text.replace("text", "TEXT"),
    ],
    ids=["bom", "crlf", "cr", "no last newline", "blank lines", "letter case"],
)
@pytest.mark.parametrize("suffix", SAMPLES)
def test_the_way_a_file_was_saved_changes_nothing(save, suffix, change):
    store = whole_store(save(f"a{suffix}", change(SAMPLES[suffix])), document="block")
    assert documents(store) == TEXTS
    assert store.skipped == {}


@pytest.mark.parametrize(
    ("content", "titles"),
    [
        (delimited(";"), 0),
        (delimited("|"), 0),
        ("Our corpus, second draft\n,\n" + delimited(","), 1),
        ("Text;\n" + delimited(";") + ";\n", 1),
        ("sep=;\n" + delimited(";"), 1),
        (delimited(",").replace("\n2,", "\nid,text\n2,"), 1),
    ],
)
def test_a_table_may_have_titles_and_another_delimiter(save, content, titles):
    store = whole_store(save("a.csv", content))
    assert documents(store) == TEXTS
    assert sum(store.skipped.values()) == titles


@pytest.mark.parametrize("quotes", [['"Go," she said.', "b"], ['"Opens', "b", 'a " closes']])
def test_a_tsv_without_quoting_keeps_its_quotes(save, quotes):
    assert read(save("a.tsv", "text\tid\n" + "".join(f"{t}\t1\n" for t in quotes))) == quotes


def test_a_single_column_keeps_its_commas(save):
    assert read(save("a.csv", 'text\none, two; three\n"a ""b"""\n')) == ["one, two; three", 'a "b"']


@pytest.mark.parametrize("chunk", [2, 1 << 20])
@pytest.mark.parametrize(
    ("document", "expected"),
    [("file", ["ab\ncd  \n \n\nef"]), ("block", ["ab\ncd", "ef"]), ("line", ["ab", "cd", "ef"])],
)
def test_the_user_chooses_what_a_document_is(save, monkeypatch, document, expected, chunk):
    monkeypatch.setattr(readers, "_TEXT_CHUNK", chunk)
    path = save("a.txt", "\n" * chunk.bit_length() + "ab\ncd  \n \n\nef\n")
    assert read(path, document=document) == expected


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-le"])
def test_another_encoding_is_read_only_when_named(save, encoding):
    path = save("a.txt", "first\nЁжик\n".encode(encoding))
    line = 2 if encoding == "cp1251" else 1
    with pytest.raises(PretraxError, match=rf"a\.txt, line {line} is not utf-8.*data\.encoding"):
        read(path)
    assert read(path, encoding=encoding) == ["first\nЁжик"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n["b"]', "line 2 is not a JSON object"),
        ("a.json", '[{"text": "a"}, "b"]', "item 2 is not a JSON object"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"id": 1, "body": "b"}', "line 2 has no .*'id', 'body'"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: the field is of type list"),
        ("a.csv", "id;body\n1;a\n", r"line 1 has no field 'text'. Set data.field .*'id', 'body'"),
        ("a.csv", "text,text\na,b\n", "2 fields called 'text'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4 has 3 cells"),
        ("a.csv", "id,text\n1,a\n2\n", "line 3 has 1 cells"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3 has a double quote"),
        ("a.tsv", 'text\tid\n"a\t1\nb"\t2\n', "1 rows if its double quotes .* 2 if"),
        ("a.tsv", 'text\tid\n"a" b\t1\nc\n', "line 3 has 1 cells"),
        ("a.parquet", parquet_bytes(body=["a"]), "has no field 'text'.*'body'"),
        ("a.parquet", parquet_bytes(text=[b"a", b"\xff"]), "row 2 is not UTF-8"),
        ("a.parquet", "plain text", "Cannot read"),
        ("a.txt", " \n", "holds no text"),
        ("a.csv", "", "holds no text"),
    ],
)
def test_bad_input_names_the_place_and_the_cause(save, name, content, message):
    with pytest.raises(PretraxError, match=message) as caught:
        read(save(name, content))
    assert name in str(caught.value)


@pytest.mark.parametrize("compression", [".gz", ".bz2", ".xz", ".zst"])
def test_a_truncated_archive_is_not_read_in_part(save, compression):
    path = save(f"a.txt{compression}", " ".join(map(str, range(20_000))))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(PretraxError, match="Cannot read"):
        read(path)


def test_an_overlong_record_is_refused(save, monkeypatch):
    monkeypatch.setattr(records, "LONGEST_RECORD", 20)
    with pytest.raises(PretraxError, match="line 2 is longer than 20"):
        read(save("a.jsonl", '{"text": "a"}\n{"text": "a much longer one"}\n'))


def test_a_folder_is_read_in_order_and_what_is_skipped_is_counted(save, tmp_path):
    for name in ("c.TXT", "a/deep.txt.gz", ".hidden.txt", ".git/x.txt", "notes.md"):
        save(name, name)
    write_jsonl(tmp_path / "b.jsonl", ["b", None, " "])
    store = whole_store(tmp_path)
    assert documents(store) == ["a/deep.txt.gz", "b", "c.TXT"]
    assert store.skipped == {"empty documents": 2, "files of other formats": 1}
    assert read(tmp_path / "**") == ["a/deep.txt.gz", "b", "c.TXT", "notes.md"]
    assert read([tmp_path / "*.md", tmp_path / "a"]) == ["notes.md", "a/deep.txt.gz"]


def test_a_name_with_brackets_is_no_glob(save):
    assert read(save("part[1].txt", "text")) == ["text"]


def test_a_source_without_readable_files_is_refused(tmp_path):
    with pytest.raises(PretraxError, match="no file matches"):
        read(tmp_path / "*.txt")
    with pytest.raises(PretraxError, match=r"pretrax\.texts"):
        read(["A text where a name belongs. " * 200])
    with pytest.raises(PretraxError, match=r"holds no \.txt"):
        read(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(PretraxError, match="pipe to a file"):
        read(tmp_path / "pipe")
