import errno
import json
import os
import subprocess
import sys
from collections import Counter

import loky
import numpy as np
import pytest
from corpus_tools import BYTES, articles, documents, prose, whole_store, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers

from pretrax.data import corpus as corpus_module
from pretrax.data import progress, sources, texts, workers
from pretrax.data.corpus import prepare
from pretrax.data.entries import MARKER
from pretrax.data.settings import DataSettings
from pretrax.data.store import ARRAYS, TokenStore
from pretrax.data.writer import StoreWriter
from pretrax.errors import PretraxError


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRETRAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(cache, monkeypatch):
    """Grows by one whenever text is tokenized."""
    calls, tokenize = [], corpus_module._tokenize
    monkeypatch.setattr(corpus_module, "_tokenize", lambda *a: calls.append(tokenize(*a)))
    return calls


def parts(corpus):
    return [documents(store) for store in (corpus.train[0][0], corpus.valid, corpus.test) if store]


def ids(text):
    return BYTES.encode(text).ids


def test_each_document_ends_with_one_eos():
    store = whole_store(texts(["Go. On", "aé中"]))
    assert store.tokens.tolist() == [*ids("Go. On"), 5, *ids("aé中"), 5]
    assert store.documents.tolist() == [0, 7, 14]
    assert store.sentences.tolist() == [0, 3, 7, 14]
    assert store.text_bytes == 12
    assert {type(getattr(store, name)) for name in ARRAYS} == {np.ndarray}
    assert store.documents.dtype == store.sentences.dtype == np.int64


@given(
    st.lists(st.lists(st.sampled_from(["Ab. ", "\n\n", "中文。", "~", "~" * 17_000]), max_size=4)),
    st.sampled_from([1, 10, 200_000]),
)
def test_the_store_holds_each_document_whatever_the_batches(fragments, batch):
    tokenizer = Tokenizer.from_str(BYTES.to_str())
    tokenizer.normalizer = normalizers.Replace("~", "")
    given = ["".join(each) for each in fragments] + [f"batch {batch}", "~"]
    expected = [kept for text in given if (kept := text.strip().replace("~", ""))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "BATCH_CHARACTERS", batch)
        store = whole_store(texts(given), tokenizer)
    assert documents(store) == expected
    assert store.skipped == {"empty documents": len(given) - len(expected)}
    assert np.flatnonzero(store.tokens == 5).tolist() == (store.documents[1:] - 1).tolist()
    assert set(store.documents) <= set(store.sentences)
    assert (np.diff(store.sentences) > 0).all()
    assert store.word_starts[store.sentences[:-1]].all()


@pytest.mark.parametrize(("count", "share", "held"), [(2, 0.01, [1]), (10, 0.01, [2])])
def test_a_tiny_corpus_still_has_validation_text(count, share, held):
    given = articles(count)
    train, *others = parts(prepare(DataSettings(train=texts(given), held_out=share), BYTES))
    assert [len(part) for part in others] == held
    assert sorted(train + others[0]) == sorted(given)


def test_held_out_documents_are_whole_disjoint_and_the_same_in_any_order():
    given = articles(300) * 2
    train, valid, test = parts(prepare(DataSettings(train=texts(given), held_out=0.1), BYTES))
    assert Counter(train + valid + test) == Counter(given)
    assert len({*train}) + len({*valid}) + len({*test}) == 300
    for part in valid, test:
        assert len("".join(part)) / len("".join(given)) == pytest.approx(0.1, abs=0.005)
    reordered = parts(prepare(DataSettings(train=texts(given[::-1]), held_out=0.1), BYTES))
    assert reordered[1] == valid[::-1]


def test_one_large_document_gives_stretches_from_all_over():
    text = " ".join(map(str, range(60_000)))
    found = parts(prepare(DataSettings(train=texts([text]), held_out=0.05), BYTES))
    train, valid, test = ([list(map(int, d.split())) for d in part] for part in found)
    # No document jumps over a stretch that was taken out, and together they are the text.
    assert [n for run in sorted(train + valid + test) for n in run] == list(range(60_000))
    for part in valid, test:
        assert sum(map(len, part)) == pytest.approx(3000, rel=0.2)
        assert part[0][0] < 12_000 and part[-1][0] > 48_000


def test_given_parts_are_used_as_they_are():
    train, valid, test = articles(30), ["Valid."], ["Test."]
    names = {"train": texts(train), "valid": texts(valid), "test": texts(test)}
    assert parts(prepare(DataSettings(**names), BYTES)) == [train, valid, test]
    assert parts(prepare(DataSettings(**names | {"test": None}), BYTES)) == [train, valid]
    kept, held, scored = parts(prepare(DataSettings(**names | {"valid": None}), BYTES))
    assert (sorted(kept + held), scored) == (sorted(train), test)


def test_text_that_cannot_be_kept_apart_is_refused(tmp_path):
    with pytest.raises(PretraxError, match=r"one short document.*data\.valid"):
        prepare(DataSettings(train=texts(["All there is."])))
    write_jsonl(tmp_path / "train.jsonl", ["a"])
    with pytest.raises(PretraxError, match=r"share text from .*other\.jsonl"):
        prepare(DataSettings(train=tmp_path, valid=write_jsonl(tmp_path / "other.jsonl", ["b"])))
    with pytest.raises(PretraxError, match=r"share text from .*train\.jsonl"):
        prepare(DataSettings(train={tmp_path: 1, tmp_path / "train.jsonl": 1}))


def test_a_document_that_is_most_of_the_corpus_is_validated_on_too():
    valid = prepare(DataSettings(train=texts([*articles(60), "large " * 50_000])), BYTES).valid
    assert any("large" in text for text in documents(valid))


def test_a_mixture_holds_out_text_of_each_source():
    mixture = {texts(["a1", "a2", ""]): 3, texts(["b1", "b2"]): 1}
    corpus = prepare(DataSettings(train=mixture), BYTES)
    assert [(documents(s), weight) for s, weight in corpus.train] == [
        (["a1"], 0.75),
        (["b1"], 0.25),
    ]
    assert documents(corpus.valid) == ["a2", "b2"]
    assert json.loads(json.dumps(corpus.summary()))["valid"]["tokens"] == 6
    assert corpus.describe().splitlines()[0] == (
        "train 1: 1 document, 3 tokens, 0.00% unknown, 75.0% of rows; empty documents skipped: 1"
    )


@pytest.mark.parametrize("clock_tick", [0, 2], ids=["remembered digest", "fresh file"])
def test_the_cache_follows_content(tmp_path, builds, monkeypatch, clock_tick):
    monkeypatch.setattr("pretrax.data.digests._CLOCK_TICK", clock_tick)
    path = write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    first = whole_store(path)
    path = path.rename(tmp_path / "moved.jsonl")
    assert whole_store(path, Tokenizer.from_str(BYTES.to_str()), length=64).folder == first.folder
    assert len(builds) == 1

    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write_jsonl(path, ["one", "twO"])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert documents(whole_store(path)) == ["one", "twO"]

    swapped = json.loads(BYTES.to_str())
    vocabulary = swapped["model"]["vocab"]
    vocabulary["o"], vocabulary["e"] = vocabulary["e"], vocabulary["o"]
    assert documents(whole_store(path, Tokenizer.from_str(json.dumps(swapped)))) == ["eno", "twO"]


def test_the_fingerprint_follows_the_stored_arrays_alone(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    fingerprint = whole_store(tmp_path / "a.txt", document="line").fingerprint
    assert whole_store(texts(["one", "", "two"])).fingerprint == fingerprint
    assert whole_store(texts(["two", "one"])).fingerprint != fingerprint


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_a_saved_tokenizer_finds_the_same_store(builds, kind):
    settings = DataSettings(train=texts(articles(30)), tokenizer=kind)
    first = prepare(settings)
    again = prepare(settings, Tokenizer.from_str(first.tokenizer.to_str(pretty=True)))
    assert again.valid.folder == first.valid.folder
    assert len(builds) == 1


@pytest.mark.parametrize("damage", ["no marker", "short file"])
def test_an_unfinished_store_is_never_read(cache, damage):
    source = texts(["abc"])
    folder = whole_store(source).folder
    (folder / "tokens.bin").write_bytes(bytes(8 if damage == "no marker" else 6))
    if damage == "no marker":
        (folder.parent / MARKER).unlink()
    assert documents(whole_store(source)) == ["abc"]


def test_text_that_changes_while_it_is_read_is_not_cached(tmp_path, cache, monkeypatch):
    path, close = write_jsonl(tmp_path / "a.jsonl", ["one"]), StoreWriter.close
    monkeypatch.setattr(StoreWriter, "close", lambda s: write_jsonl(path, ["two"]) and close(s))
    with pytest.raises(PretraxError, match="changed while"):
        whole_store(path)
    assert not list(cache.glob("stores/*/"))


def test_a_full_disk_gets_a_message_and_leaves_nothing(cache, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(StoreWriter, "_write", fail)
    with pytest.raises(PretraxError, match=r"No space left.*PRETRAX_CACHE"):
        whole_store(texts(["abc"]))
    assert not list(cache.glob("stores/*/"))


def test_processes_that_build_one_store_at_once_all_succeed(cache):
    script = (
        "import sys; from pretrax.data.corpus import *;"
        "print(prepare(DataSettings(train=sys.argv[1])).train[0][0].folder)"
    )
    command = [sys.executable, "-c", script, texts(articles(500))]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    folders = {process.communicate()[0].strip() for process in processes}
    assert [process.returncode for process in processes] == [0, 0, 0]
    [store] = cache.glob("stores/*/train-0")
    assert folders == {str(store)}
    assert len(TokenStore.open(store).documents) > 480


def test_workers_build_the_same_store_and_report_progress(cache, monkeypatch, capsys):
    source = texts([*articles(200), " ".join(prose(2000)), "[MASK] 中文。"])
    alone = whole_store(source)
    (alone.folder.parent / MARKER).unlink()
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    monkeypatch.setattr(workers, "CHARACTERS_A_WORKER", 1)
    monkeypatch.setattr(workers, "BATCH_CHARACTERS", 5000)
    monkeypatch.setattr(workers, "Encoder", None)  # so that only a worker can encode
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(progress, "_CHARACTERS_BETWEEN_UPDATES", 1)
    assert whole_store(source).fingerprint == alone.fingerprint
    assert "Tokenizing: 100%" in capsys.readouterr().err


def test_a_killed_build_leaves_no_worker_and_no_store_behind(cache):
    script = """
import os, sys
from pretrax.data import corpus, workers
workers.loky.cpu_count, workers.CHARACTERS_A_WORKER, workers.BATCH_CHARACTERS = lambda: 2, 1, 10**5
corpus.StoreWriter._write = lambda *_: os.kill(os.getpid(), 9)
corpus.prepare(corpus.DataSettings(train=sys.argv[1], valid=sys.argv[1], vocab_size=262))
"""
    given = articles(3000)
    # The workers share its output, so this returns only once they too have gone.
    command = [sys.executable, "-c", script, texts(given)]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == -9
    assert documents(whole_store(texts(given))) == given


def test_the_built_in_corpus_is_the_standard_librarys_documentation():
    pieces = sources.Source.find(None, "train", DataSettings()).pieces(Counter())
    text = "".join(piece.text for piece in pieces)
    assert 1_500_000 < len(text) < 3_000_000
    assert text.count(" ".join(json.JSONDecoder.decode.__doc__.split())) == 1
    assert 'The "assert" statement' in text
    assert "antigravity" not in sys.modules
