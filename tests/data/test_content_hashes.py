import itertools
import unicodedata

import numpy as np
import pytest
from corpus_tools import prose
from hypothesis import given
from hypothesis import strategies as st

from pretrax.data import hashing
from pretrax.data.hashing import MAX_WINDOW_GAP, WINDOW_LENGTH, find_letters, hash_pieces
from pretrax.data.pieces import Piece, cut
from pretrax.data.ranges import Ranges

bounds = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


def hash_windows(pieces):
    """Return the hash of each selected window, by its stop position."""
    return {
        stop: window_hash
        for batch in hash_pieces(pieces)
        for stop, window_hash in zip(batch.window_stops, batch.window_hashes, strict=True)
    }


@given(bounds, bounds)
def test_ranges_agree_with_sets(members, queries):
    def list_positions(ranges):
        return [n for start, stop in ranges.edges.reshape(-1, 2) for n in range(start, stop)]

    ranges = Ranges.merge(*np.array(members, int).reshape(-1, 2).T)
    expected = {n for start, stop in members for n in range(start, stop)}
    assert list_positions(ranges) == sorted(expected)
    assert ranges.size == len(expected)
    assert (np.diff(ranges.edges) > 0).all()
    for start, stop in map(sorted, queries):
        inside = sorted(expected & set(range(start, stop)))
        assert list_positions(ranges.clip(start, stop)) == inside
        assert ranges.count_within(np.array([start]), np.array([stop])) == [len(inside)]


@pytest.mark.parametrize(
    ("text", "other", "is_equal"),
    [
        ("The cat, again.", "THE\tCAT\r\nAGAIN", True),
        ("\u201cIt\u2019s so\u00a0\u2013 no\u201d", '"It\'s so - no"', True),
        ("Déjà Ёлка", unicodedata.normalize("NFD", "déjà ёлка"), True),
        ("中文\uff0c很好。", "中文, 很好", True),
        ("12-3", "12*3", False),
        ("我爱你", "我爱他", False),
        ("का", "कि", False),
    ],
)
def test_letters_ignore_only_formatting(text, other, is_equal):
    assert np.array_equal(find_letters(text)[0], find_letters(other)[0]) == is_equal


@given(st.text("abc", min_size=WINDOW_LENGTH + MAX_WINDOW_GAP, max_size=300), st.text("xyz"))
def test_a_passage_has_the_same_windows_at_any_alignment(passage, prefix):
    expected = hash_windows([Piece(passage)])
    embedded = hash_windows([Piece(f"{prefix}{passage}xyz")])
    stops = range(WINDOW_LENGTH, len(passage) + 1)
    assert expected == {s: embedded[s + len(prefix)] for s in stops if s + len(prefix) in embedded}
    edges = [WINDOW_LENGTH - 1, *expected, len(passage) + 1]
    assert max(np.diff(edges)) <= MAX_WINDOW_GAP


def test_hashes_do_not_depend_on_pieces_or_batches(monkeypatch):
    text = " ".join(prose(300))
    expected = hash_windows([Piece(text)])
    [whole] = hash_pieces([Piece(text)])
    monkeypatch.setattr(hashing, "BATCH_CHARACTERS", 1)
    pieces = list(cut([(text, True)]))
    assert hash_windows(pieces) == expected
    records = np.concatenate([batch.pieces for batch in hash_pieces(pieces)])
    assert records["prefix_hash"][records["is_last"]] == whole.pieces["prefix_hash"]
    assert all(a["stop"] == b["start"] for a, b in itertools.pairwise(records))
