"""A file's format is known or asked for: nothing but prose is read as prose."""

import gzip
import io
import json
import random
import struct
import tarfile
import zipfile
from collections import Counter
from compression import zstd

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import ipc, parquet

from pretrax.data import records
from pretrax.data.readers import jsonl_records
from pretrax.data.settings import DataSettings
from pretrax.data.sources import Source
from pretrax.errors import PretraxError

TEXTS = ["The tide came in.", 'She said "wait".', "Ёж и 中文"]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def read_source(name, skipped=None, **values):
    settings = DataSettings.parse("data", values)
    pieces = Source.find(str(name), "train", settings).pieces(
        Counter() if skipped is None else skipped
    )
    return [(piece.text, piece.target) if piece.target else piece.text for piece in pieces]


def create_tar(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def serialize_table(rows, create_writer):
    table = pa.Table.from_pylist(rows)
    buffer = io.BytesIO()
    with create_writer(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


KNOWN_FILES = {
    "shard.jsonl.zstd": zstd.compress(JSON_LINES),
    "SHARD.JSONL.GZ": gzip.compress(JSON_LINES),
    "array.json": json.dumps(ROWS),
    "indented.json": "\ufeff\n" + json.dumps(ROWS, indent=2),
    "file.arrow": serialize_table(ROWS, ipc.new_file),
    "stream.arrow": serialize_table(ROWS, ipc.new_stream),
    "corpus.tar.gz": create_tar({"corpus/a.jsonl": JSON_LINES, "README.md": b"Hi"}, "w:gz"),
    "corpus.tar.zst": zstd.compress(create_tar({"./a.jsonl.gz": gzip.compress(JSON_LINES)})),
    "corpus.zip": create_zip({f"{index}.txt": TEXTS[index] for index in (2, 0, 1)}),
    "nested.tgz": create_tar({"inner.zip": create_zip({"a.jsonl": JSON_LINES})}, "w:gz"),
}
MISNAMED_FILES = {
    "wiki_00": ("jsonl", JSON_LINES),
    "part-00000.gz": ("jsonl", gzip.compress(JSON_LINES)),
    "records.txt": ("jsonl", b"\xef\xbb\xbf\r\n" + JSON_LINES),
    "long.jsonl.1": ("jsonl", b'{"padding": "' + b"x" * 9000 + b'",' + JSON_LINES[1:]),
    "array.dump": ("json", json.dumps(ROWS, indent=2)),
    "table.dat": ("tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in TEXTS)),
    "000000_0": ("parquet", serialize_table(ROWS, parquet.ParquetWriter)),
    "data.ipc": ("arrow", serialize_table(ROWS, ipc.new_stream)),
}


@pytest.mark.parametrize("name", KNOWN_FILES)
def test_a_known_extension_is_read_by_name_and_in_a_directory(write_file, name):
    path = write_file(name, KNOWN_FILES[name])
    assert read_source(path) == TEXTS
    assert read_source(path.parent) == TEXTS


@pytest.mark.parametrize("name", MISNAMED_FILES)
def test_records_under_another_name_need_the_format_setting(write_file, name):
    file_format, content = MISNAMED_FILES[name]
    path = write_file(name, content)
    with pytest.raises(PretraxError, match=rf"{name} .*data\.format={file_format}\b"):
        read_source(path)
    assert read_source(path, format=file_format) == TEXTS
    write_file("README.md", "About this corpus")
    assert read_source(path.parent, format=file_format) == TEXTS


@pytest.mark.parametrize(
    ("content", "description"),
    [
        ("<!DOCTYPE html>\n<html><p>Hello</p></html>", "HTML"),
        ('<mediawiki xml:lang="en">\n<page/>', "XML"),
        ('<doc id="12" title="Tide">\nThe tide.\n</doc>', "XML"),
        ("WARC/1.0\nWARC-Type: conversion", "WARC"),
        ("# sent_id = 1\n1\tHello\thello\tINTJ", "CoNLL"),
    ],
)
def test_markup_is_read_only_as_declared_text(write_file, content, description):
    path = write_file("dump", content)
    with pytest.raises(PretraxError, match=rf"holds {description}.*data\.format=text"):
        read_source(path)
    assert read_source(path, format="text") == [content]


@pytest.mark.parametrize(
    "content",
    [
        '<p align="center">A logo</p>\n\n# Title',
        "[![badge](a.svg)](b)\n\nText",
        "<unk> shares rose",
        "{braces} in prose",
        '["Laughter"] He went on.',
        "Text, sound and image\nare media.",
        "PAR1 is a receptor.",
        "One stray \0 byte in a longer sentence of ordinary prose.",
    ],
)
def test_prose_with_an_unknown_extension_is_text(write_file, content):
    assert read_source(write_file("a.md", content).with_name("*.md")) == [content]


def test_the_format_setting_leaves_known_extensions_alone(write_file):
    assert read_source(write_file("a.jsonl", JSON_LINES), format="text") == TEXTS


def test_the_key_changes_only_with_the_way_a_file_is_read(write_file):
    path = str(write_file("a.txt", "text\nA line."))
    default, text, table = (
        Source.find(path, "train", DataSettings(format=name)).key()
        for name in (None, "text", "csv")
    )
    assert default == text != table


BINARY_FILES = {
    "tokens.bin": ("binary file", struct.pack("<500H", *range(40, 540))),
    "short.bin": ("binary file", b"\x81\xfe\x93\xc1"),
    "noise": ("binary file", random.Random(0).randbytes(5000)),
    "corpus.xz": ("tar archive", create_tar({"a.txt": b"Text"}, "w:xz")),
    "report.docx": ("zip archive", create_zip({"word/document.xml": "<a/>"})),
    "paper.txt": ("PDF", b"%PDF-1.7\n1 0 obj"),
    "sheet.csv": ("zip archive", create_zip({"xl/workbook.xml": "<a/>" * 500})),
    "a.jsonl.lz4": ("LZ4", b"\x04\x22\x4d\x18\x64\x40\xa7"),
}


@pytest.mark.parametrize("name", BINARY_FILES)
def test_a_binary_file_is_refused_for_what_it_is(write_file, name):
    description, content = BINARY_FILES[name]
    with pytest.raises(PretraxError, match=f"{name} is .*{description}") as caught:
        read_source(write_file(name, content))
    assert "encoding" not in str(caught.value).partition(f"{name} is")[2]


def test_a_directory_saved_by_datasets_gives_its_records_once(write_file, tmp_path):
    for name in ("data-00000-of-00001.arrow", "cache-0123456789abcdef.arrow"):
        write_file(f"train/{name}", KNOWN_FILES["stream.arrow"])
    for name in ("dataset_dict.json", "train/dataset_info.json", "train/state.json"):
        write_file(name, '{\n  "splits": ["train"]\n}')
    assert read_source(tmp_path) == TEXTS
    assert read_source(tmp_path / "train" / "*") == TEXTS


def test_an_archive_beside_its_extracted_files_is_skipped(write_file, tmp_path):
    write_file("a.jsonl", JSON_LINES)
    write_file("corpus.tar.gz", KNOWN_FILES["corpus.tar.gz"])
    skipped = Counter()
    assert read_source(tmp_path, skipped) == TEXTS
    assert +skipped == {"files of other formats": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tar.gz", KNOWN_FILES["corpus.tar.gz"][:-6], r"Cannot read .*a\.tar\.gz"),
        ("a.zip", KNOWN_FILES["corpus.zip"][:-30], r"Cannot read .*a\.zip"),
        ("a.tar", create_tar({"../a.txt": b"Text"}), "outside its root"),
        ("text8.zip", create_zip({"text8": "some words"}), r"Set data\.format"),
        ("a.arrow", KNOWN_FILES["stream.arrow"][:-40], r"Cannot read .*a\.arrow"),
    ],
    ids=["truncated tar", "truncated zip", "parent path", "unknown member", "truncated arrow"],
)
def test_a_bad_container_is_refused(write_file, name, content, message):
    with pytest.raises(PretraxError, match=message):
        read_source(write_file(name, content))


def test_a_json_array_over_the_limit_is_refused(write_file, monkeypatch):
    monkeypatch.setattr(records, "LONGEST_RECORD", 60)
    with pytest.raises(PretraxError, match=r"over 60 characters.*JSON Lines"):
        read_source(write_file("a.json", json.dumps(ROWS, indent=2)))


def test_an_unpaired_surrogate_is_replaced_and_counted(write_file):
    path = write_file("a.jsonl", JSON_LINES + rb'{"text": "\ud83d\ude00 \\ud83d cut \ud83d"}')
    skipped = Counter()
    assert read_source(path, skipped) == [*TEXTS, "\U0001f600 \\ud83d cut \ufffd"]
    assert +skipped == {"unpaired surrogates": 1}


@given(st.text(st.sampled_from('a\\"u\ud83d\ude00\U0001f600'), max_size=8))
def test_surrogates_are_repaired_as_a_utf16_decoder_does(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "surrogates.jsonl"
    path.write_text(json.dumps({"text": text}))
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert [row["text"] for _, row in jsonl_records(path, "utf-8")] == [expected]


@pytest.mark.parametrize("extension", [".jsonl", ".parquet", ".arrow"])
def test_a_nested_field_is_named_by_its_path(write_file, extension):
    rows = [{"doc": {"body": {"text": text}, "id": 1}} for text in TEXTS] + [{"doc": None}]
    content = {
        ".jsonl": "\n".join(map(json.dumps, rows)),
        ".parquet": serialize_table(rows, parquet.ParquetWriter),
        ".arrow": serialize_table(rows, ipc.new_stream),
    }[extension]
    path = write_file(f"a{extension}", content)
    skipped = Counter()
    assert read_source(path, skipped, field="doc/body/text") == TEXTS
    assert +skipped == {"empty documents": 1}
    with pytest.raises(PretraxError, match=r"has no field 'text'.*'doc/body/text'"):
        read_source(path)


def test_a_column_is_named_by_its_number(write_file):
    path = write_file("a.csv", '"3","Stocks rise","They rose, again."\n"1","Rain","It rained."\n')
    assert read_source(path, field="#3") == ["They rose, again.", "It rained."]
    assert read_source(path, field="#3", header=True) == ["It rained."]


PAIRS = [("The sea is calm.", "Das Meer ist ruhig."), ("We left early.", "Wir gingen früh.")]


def format_pairs(first_row):
    return "".join(f"{source}\t{target}\n" for source, target in [first_row, *PAIRS])


@pytest.mark.parametrize(
    "first_row",
    [
        ("Thank you", "Danke"),
        ("dog", "Hund"),
        ("Frage", "Antwort"),
        ("What the customer wrote", "What we sent back"),
        ("Sentence as it was written (EN)", "Its translation (DE)"),
    ],
)
def test_an_ambiguous_first_row_of_pairs_needs_the_header_setting(write_file, first_row):
    path = write_file("a.tsv", format_pairs(first_row))
    with pytest.raises(PretraxError, match=r"line 1 could be a header or data.*data\.header"):
        read_source(path, parallel=True)
    assert read_source(path, parallel=True, header=True) == PAIRS
    assert read_source(path, parallel=True, header=False) == [first_row, *PAIRS]


@pytest.mark.parametrize(
    "header",
    [("English source text", "German target text"), ("en-US", "de-DE"), ("text_a", "Sentence 2")],
)
def test_a_row_of_column_names_is_a_header(write_file, header):
    assert read_source(write_file("a.tsv", format_pairs(header)), parallel=True) == PAIRS


@pytest.mark.parametrize(
    "pairs",
    [
        [("Thanks!", "Danke!"), *PAIRS],
        [("a man rides a horse", "ein mann reitet"), ("two dogs play", "zwei hunde spielen")],
        [("source 0", "target 0"), ("source 1", "target 1")],
    ],
)
def test_a_first_row_like_the_others_is_a_pair(write_file, pairs):
    path = write_file("a.tsv", "".join(f"{source}\t{target}\n" for source, target in pairs))
    assert read_source(path, parallel=True) == pairs


def test_pairs_are_read_from_nested_fields_and_from_arrow(write_file):
    rows = [{"pair": {"de": target, "en": source}} for source, target in PAIRS]
    path = write_file("a.arrow", serialize_table(rows, ipc.new_stream))
    assert read_source(path, parallel="pair/en,pair/de") == PAIRS


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_stray_carriage_return_does_not_shift_aligned_files(write_file, ending):
    sources = write_file("a.en", ending.join(["One\rcat.", "Two.", "Three dogs."]))
    targets = write_file("a.de", ending.join(["Eine Katze.", "Zwei.", "Drei\rHunde."]))
    source = Source.find((str(sources), str(targets)), "train", DataSettings(parallel=True))
    assert [(piece.text, piece.target) for piece in source.pieces(Counter())] == [
        ("One cat.", "Eine Katze."),
        ("Two.", "Zwei."),
        ("Three dogs.", "Drei Hunde."),
    ]


def test_a_trailing_delimiter_adds_no_column_to_pairs(write_file):
    path = write_file("a.tsv", "".join(f"{source}\t{target}\t\n" for source, target in PAIRS))
    assert read_source(path, parallel=True) == PAIRS


@pytest.mark.parametrize("name", ["README.txt", "readme.txt", "LICENSE-MIT.txt", "md5sums.txt"])
def test_documentation_does_not_hide_the_corpus(write_file, name):
    directory = write_file(name, "About").parent
    assert read_source(directory) == ["About"]
    write_file("wiki_00", "Prose")
    with pytest.raises(PretraxError, match=r"Set data\.format"):
        read_source(directory)
    assert read_source(directory, format="text") == ["Prose"]
    write_file("books.zip", create_zip({"a.txt": "Book"}))
    assert read_source(directory) == ["Book"]
    write_file("story.txt", "Story")
    assert read_source(directory) == ["About", "Story"]
