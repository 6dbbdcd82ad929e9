"""Leaks are counted independently of the hashes, by searching for held-out sentences."""

import random
import re

import pytest
from corpus_tools import BYTES, articles, documents, prose

from pretrax.data import hashing, overlap, survey, texts
from pretrax.data.corpus import COPIES_REMOVED, prepare
from pretrax.data.settings import DataSettings
from pretrax.errors import PretraxError

ARTICLES = articles(150, sentences=12)
UNRELATED = [" ".join(prose(12, seed)) for seed in range(1000, 1010)]


def list_sentences(*stores):
    """Return the complete sentences of at least 8 words, in lower case and with single spaces."""
    return {
        " ".join(words)
        for store in stores
        for document in documents(store)
        for sentence in re.findall(r"[^.]+\.", document.lower())
        if len(words := sentence.split()) >= 8
    }


def count_leaks(corpus):
    training = list_sentences(*(store for store, _ in corpus.train))
    valid = list_sentences(corpus.valid)
    test = list_sentences(*filter(None, [corpus.test]))
    assert len(valid) > 3
    return len(training & valid) + len(training & test) + len(valid & test)


def prepare_texts(train, remove_copies=True, **held_out):
    sources = {part: texts(text) for part, text in held_out.items()}
    settings = DataSettings(train=texts(train), held_out=0.05, **sources)
    return prepare(settings, BYTES, remove_copies)


def join_shuffled(parts):
    return [" ".join(random.Random(0).sample(parts, len(parts)))]


COPIES = {
    "whitespace": ARTICLES + [text.replace(" ", "\r\n", 3) for text in ARTICLES],
    "case": ARTICLES + [text.upper() for text in ARTICLES],
    "header": ARTICLES + [f"Copy {index}.\n{text}" for index, text in enumerate(ARTICLES)],
    "one file, repeated": [" ".join(["Preface.", *ARTICLES, *ARTICLES])],
    "one file, shuffled": join_shuffled(ARTICLES * 2),
    "two files": [" ".join(ARTICLES)] * 2,
    "inside longer documents": ARTICLES + [" ".join(ARTICLES[i::30]) for i in range(30)],
    "twelve copies": [" ".join(ARTICLES[:60] * 12)],
}


@pytest.mark.parametrize("case", COPIES)
def test_copies_do_not_cross_splits(case):
    corpus = prepare_texts(COPIES[case])
    summary = corpus.summary()
    assert count_leaks(corpus) == 0
    assert summary["valid"]["training_overlap"] == summary["test"]["training_overlap"] == 0
    assert summary["test"]["validation_overlap"] == 0
    assert 0 < summary["train"]["removed_fraction"] < 0.5
    assert summary["train"]["repeated_fraction"] > 0.4
    assert COPIES_REMOVED in corpus.get_fingerprints()


def test_small_chunks_and_batches_also_find_every_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("PRETRAX_CACHE", str(tmp_path))
    monkeypatch.setattr(hashing, "BATCH_CHARACTERS", 10_000)
    monkeypatch.setattr(survey, "BATCH_HASHES", 1)
    monkeypatch.setattr(overlap, "CHUNK_HASHES", 200)
    assert count_leaks(prepare_texts(COPIES["one file, shuffled"])) == 0


def test_kept_copies_are_measured():
    corpus = prepare_texts(COPIES["one file, shuffled"], remove_copies=False)
    valid = list_sentences(corpus.valid)
    expected = len(valid & list_sentences(corpus.train[0][0])) / len(valid)
    assert expected > 0.8
    assert corpus.summary()["valid"]["training_overlap"] == pytest.approx(expected, abs=0.07)
    assert COPIES_REMOVED not in corpus.get_fingerprints()


def test_copies_do_not_cross_the_sources_of_a_mixture():
    mixture = {texts(ARTICLES): 1, texts([" ".join(ARTICLES[50:])]): 1, texts(ARTICLES[:40]): 1}
    corpus = prepare(DataSettings(train=mixture, held_out=0.05), BYTES)
    assert count_leaks(corpus) == 0
    counts = [corpus.summary()[f"train {number}"]["duplicate_documents"] for number in (1, 2, 3)]
    assert counts == [0, 0, 40]


def test_duplicates_are_reported():
    corpus = prepare_texts(ARTICLES + [text.lower() for text in ARTICLES[:50]])
    assert corpus.summary()["train"]["repeated_fraction"] == pytest.approx(0.25, abs=0.01)
    assert "Duplicates in train: 50 duplicate documents" in corpus.describe()
    assert "Overlap with the training text: valid 0.00%, test 0.00%." in corpus.describe()


def test_copies_of_given_parts_are_removed_and_nothing_else_is():
    test = [ARTICLES[0], UNRELATED[0]]
    valid = [ARTICLES[1].upper(), f"A title\n{ARTICLES[2]}", UNRELATED[1]]
    corpus = prepare_texts(ARTICLES, valid=[UNRELATED[0], *valid], test=test)
    assert documents(corpus.test) == test
    assert documents(corpus.valid) == valid
    assert documents(corpus.train[0][0]) == ARTICLES[3:]


def test_a_document_is_divided_where_a_passage_is_removed():
    before, passage, after = (" ".join(prose(60, seed)) for seed in range(3))
    corpus = prepare_texts([f"{before} {passage} {after}"], valid=[passage])
    first, second = documents(corpus.train[0][0])
    assert before.startswith(f"{first} ") or first == before
    assert after.endswith(f" {second}") or second == after
    assert len(before + after) - len(first + second) < 120


def test_a_copy_of_the_training_text_is_refused_as_validation_text():
    with pytest.raises(PretraxError, match=r"100% of data\.train .* is a copy .* data\.valid"):
        prepare_texts(ARTICLES, valid=ARTICLES[::-1])


def test_the_training_text_named_as_validation_text_is_kept_and_reported():
    corpus = prepare_texts(ARTICLES, valid=ARTICLES)
    assert documents(corpus.train[0][0]) == ARTICLES
    assert corpus.summary()["valid"]["training_overlap"] == 1


def test_text_that_is_one_repeated_sentence_is_kept_and_reported():
    corpus = prepare_texts(["The same sentence again. " * 4000])
    assert not corpus.partition.has_removals
    assert corpus.summary()["valid"]["training_overlap"] > 0.95


def test_a_shared_sentence_is_reported_and_changes_no_split():
    sentence = " ".join(prose(3, seed=999))
    train = [f"{ARTICLES[0]} {sentence}", *ARTICLES[1:]]
    valid = [f"{sentence} {UNRELATED[0]}", *UNRELATED[1:]]
    corpus = prepare_texts(train, valid=valid)
    assert documents(corpus.train[0][0]) == train
    expected = len(sentence) / len("".join(valid))
    assert corpus.summary()["valid"]["training_overlap"] == pytest.approx(expected, rel=0.35)


def test_a_template_stays_in_the_training_text_when_a_copy_is_removed():
    template = " ".join(prose(6, seed=999))
    train = [f"{template} {text}" for text in ARTICLES]
    valid = [f"{template} {text}" for text in [ARTICLES[0], *UNRELATED]]
    assert documents(prepare_texts(train, valid=valid).train[0][0]) == train[1:]


def test_a_pair_is_removed_if_its_source_is_held_out(tmp_path):
    rows = {
        "train": ["Hello.\tHallo.", "Thanks\tDanke", "Yes\tJa", "HELLO\tGuten Tag"],
        "valid": ["Hello!\tServus!", "No\tNein"],
    }
    for part, lines in rows.items():
        (tmp_path / f"{part}.tsv").write_text("\n".join(["en\tde", *lines]))
    paths = {part: tmp_path / f"{part}.tsv" for part in rows}
    corpus = prepare(DataSettings(**paths, parallel=("en", "de")), BYTES)
    assert documents(corpus.train[0][0]) == ["Thanks", "Danke", "Yes", "Ja"]


def test_the_tokenizer_is_not_trained_on_copies_of_held_out_text():
    held_out = "Zyzzyva quokka xylophone. " * 8
    settings = DataSettings(
        train=texts([*ARTICLES[:20], held_out.upper()]),
        valid=texts([held_out]),
        tokenizer="words",
        lowercase=True,
    )
    vocabulary = prepare(settings).tokenizer.get_vocab()
    assert "harbour" in vocabulary
    assert "zyzzyva" not in vocabulary


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        (ARTICLES, ["cc02ca4e3106", "6c14a7c84916", "967688bb2e99"]),
        ([" ".join(ARTICLES)], ["c35422b70085", "a8823c7e1c40", "1c0b714580de"]),
    ],
    ids=["documents", "stretches"],
)
def test_a_corpus_without_copies_has_the_stores_that_format_1_runs_expect(train, expected):
    corpus = prepare_texts(train)
    stores = [corpus.train[0][0], corpus.valid, corpus.test]
    assert [store.fingerprint[:12] for store in stores] == expected
