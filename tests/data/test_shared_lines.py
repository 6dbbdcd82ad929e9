"""Lines and pairs that are too short to contain a window."""

import random
from collections import Counter

import numpy as np
import pytest
from corpus_tools import BYTES, documents
from hypothesis import given
from hypothesis import strategies as st

from pretrax.data import hashing, survey, texts
from pretrax.data.corpus import prepare
from pretrax.data.hashing import MAX_LINE_LENGTH, MIN_LINE_LENGTH, hash_pieces
from pretrax.data.overlap import find_matches
from pretrax.data.pieces import Piece
from pretrax.data.settings import DataSettings


def generate_lines(seeds, word_count=6):
    generators = map(random.Random, seeds)
    return [
        " ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(word_count)) + "."
        for rng in generators
    ]


def prepare_lines(train, valid, remove_copies=True):
    settings = DataSettings(train=texts(["\n".join(train)]), valid=texts(["\n".join(valid)]))
    return prepare(settings, BYTES, remove_copies)


@given(st.lists(st.sampled_from(["a", "b" * 7, "ab" * 6, "c" * 120, "\n", ".\n"]), min_size=1))
def test_line_hashes_agree_with_splitlines_across_batches(fragments):
    pieces = [Piece(text, before="x" * index) for index, text in enumerate(fragments)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hashing, "BATCH_CHARACTERS", 1)
        hashes = np.concatenate([batch.lines["hash"] for batch in hash_pieces(pieces)])
    lines = "".join(fragments).replace(".", "").splitlines()
    lines = [line for line in lines if MIN_LINE_LENGTH <= len(line) <= MAX_LINE_LENGTH]
    expected = [h for batch in hash_pieces(map(Piece, lines)) for h in batch.lines["hash"]]
    assert hashes.tolist() == expected
    assert len(expected) == len(lines)
    assert len(set(expected)) == len(set(lines))


@pytest.mark.parametrize("batch_size", [1, 1 << 17])
def test_shuffled_lines_are_measured_and_removed(monkeypatch, batch_size):
    monkeypatch.setattr(hashing, "BATCH_CHARACTERS", batch_size)
    monkeypatch.setattr(survey, "BATCH_HASHES", batch_size)
    lines = generate_lines(range(batch_size, batch_size + 600))
    valid = random.Random(0).sample(lines, 60)
    assert prepare_lines(lines, valid, False).summary()["valid"]["training_overlap"] == 1
    corpus = prepare_lines(lines, valid)
    kept = "\n".join(documents(corpus.train[0][0]))
    assert not any(line in kept for line in valid)
    assert sum(line in kept for line in lines) > 520
    assert corpus.summary()["valid"]["training_overlap"] == 0


def test_repeated_lines_are_held_out_on_one_side():
    lines = generate_lines(range(1000)) * 2
    random.Random(0).shuffle(lines)
    corpus = prepare(DataSettings(train=texts(["\n".join(lines)])), BYTES)
    trained = set("\n".join(documents(corpus.train[0][0])).splitlines())
    held_out = set("\n".join(documents(corpus.test)).splitlines()[1:-1])
    assert len(held_out) > 50
    assert not trained & held_out


def test_a_few_shared_lines_are_reported_and_headings_are_not():
    train = [*generate_lines(range(100)), "External links"]
    corpus = prepare_lines(train, [*generate_lines([5, *range(200, 219)]), "External links"])
    assert not corpus.partition.has_removals
    assert corpus.summary()["valid"]["training_overlap"] == 30 / (20 * 30 + 13)


def test_a_short_query_is_found_as_a_whole_line():
    lines = generate_lines(range(50), word_count=2)
    training = prepare_lines(lines, ["Other text."]).partition.select("train")
    queries = [lines[7].upper(), lines[8][1:], *generate_lines([99], word_count=2)]
    [matches] = find_matches(hash_pieces(map(Piece, queries)), training)
    assert matches.count_shared_letters().tolist() == [10, 0, 0]


def test_reversed_pairs_are_measured_and_removed(tmp_path):
    pairs = list(zip(generate_lines(range(50), 1), generate_lines(range(50, 100), 1), strict=True))
    new_pairs = [(source, pairs[9][1]) for source in generate_lines([200, 201], 1)]
    tables = {"train": pairs, "valid": [pairs[3][::-1], pairs[4][::-1], *new_pairs]}
    for part, rows in tables.items():
        (tmp_path / f"{part}.tsv").write_text("\n".join(map("\t".join, [("en", "de"), *rows])))
    settings = DataSettings(parallel=True, **{part: tmp_path / f"{part}.tsv" for part in tables})
    assert prepare(settings, BYTES, False).summary()["valid"]["training_overlap"] == 0.5
    kept = Counter(documents(prepare(settings, BYTES).train[0][0]))
    assert kept == Counter(side for pair in pairs[:3] + pairs[5:] for side in pair)
