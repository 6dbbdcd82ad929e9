import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CLS, EOS, SEP

from pretrax import PretraxError
from pretrax.data.layouts import NO_LABEL
from pretrax.data.pairs import FAR_ROWS, Pairs, ReusedPairs
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary

VOCABULARY = Vocabulary(10_000)


def numbered(shape):
    """Sentences of these lengths. Ids count up, and each document has its own thousand."""
    counters = [itertools.count(1000 * (d + 1)) for d in range(len(shape))]
    text = [[[next(c) for _ in range(n)] for n in d] for c, d in zip(counters, shape, strict=True)]
    return TokenStore.from_ids(text, EOS)


def draw(layout, store, count):
    rng, rows = np.random.default_rng(0), layout.count(store)
    for i in range(count):
        row = layout.read(store, i % rows, rng)
        a, b = (row.tokens[(row.segments == s) & (row.tokens >= 6)].tolist() for s in (0, 1))
        yield a, b, row


def test_a_pair_is_framed_and_segmented_as_in_bert():
    [(_, _, row)] = draw(Pairs(VOCABULARY, 8, "none"), numbered([[2, 2]]), 1)
    assert row.tokens.tolist() == [CLS, 1000, 1001, SEP, 1002, 1003, SEP, 0]
    assert row.segments.tolist() == [0, 0, 0, 0, 1, 1, 1, 0]
    assert row.label == NO_LABEL


def test_half_of_the_next_sentences_are_from_another_document():
    pairs = list(draw(Pairs(VOCABULARY, 16, "nsp"), numbered([[3, 4, 3], [5, 5]]), 10_000))
    assert np.mean([row.label for _, _, row in pairs]) == pytest.approx(0.5, abs=0.02)
    assert all(row.label == (a[0] // 1000 != b[0] // 1000) for a, b, row in pairs)


SHAPES = st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=6), min_size=2, max_size=4)


@given(
    SHAPES.filter(lambda shape: max(map(sum, shape)) > 1),
    st.integers(5, 24),
    st.sampled_from(["nsp", "sop"]),
)
def test_labels_tell_the_truth(shape, length, task):
    for a, b, row in draw(Pairs(VOCABULARY, length, task), numbered(shape), 60):
        assert EOS not in row.tokens
        assert all(part == list(range(part[0], part[-1] + 1)) for part in (a, b) if part)
        if row.label == NO_LABEL:
            assert len(a + b) == 1
        elif row.label == 0:
            assert a[-1] + 1 == b[0]
        elif task == "sop":
            assert b[-1] + 1 == a[0]
        else:
            assert a[0] // 1000 != b[0] // 1000


@pytest.mark.parametrize("task", ["nsp", "sop"])
def test_both_halves_are_whole_sentences_under_either_label(task):
    for a, b, _ in draw(Pairs(VOCABULARY, 17, task), numbered([[4] * 12, [4] * 9]), 300):
        assert [a[0] % 4, b[0] % 4, len(a) % 4, len(b) % 4] == [0, 0, 0, 0]


def test_sentence_order_never_mixes_documents():
    pairs = draw(Pairs(VOCABULARY, 8, "sop"), numbered([[2, 2], [2]]), 100)
    assert {(*a, "|", *b, int(row.label)) for a, b, row in pairs} == {
        (1000, 1001, "|", 1002, 1003, 0),
        (1002, 1003, "|", 1000, 1001, 1),
        (2000, "|", 2001, 0),
        (2001, "|", 2000, 1),
    }


def test_in_one_document_unrelated_text_is_far_away():
    pairs = draw(Pairs(VOCABULARY, 12, "nsp"), numbered([[4] * 60]), 1000)
    gaps = [max(b[0] - a[-1], a[0] - b[-1]) for a, b, row in pairs if row.label == 1]
    assert len(gaps) > 400
    assert min(gaps) > (FAR_ROWS - 1) * 12


@pytest.mark.parametrize(("shape", "task"), [([[4, 4]], "nsp"), ([[1], [1]], "sop")])
def test_a_corpus_that_cannot_give_both_labels_is_refused(shape, task):
    with pytest.raises(PretraxError, match="pair"):
        Pairs(VOCABULARY, 16, task).count(numbered(shape))


def test_xlnet_rows_reuse_text_and_run_in_both_directions():
    store, layout = numbered([[3] * 20, [3] * 20]), ReusedPairs(VOCABULARY, 16, 8, True)
    pairs = list(draw(layout, store, layout.count(store)))
    for backward, text in ((False, store.tokens), (True, store.tokens[::-1])):
        rows = [row for _, _, row in pairs if row.backward == backward]
        assert (
            np.concatenate([row.tokens[:8] for row in rows])[: len(text)].tolist() == text.tolist()
        )
        for row, following in itertools.pairwise(rows[:-2]):
            assert row.tokens[8] == following.tokens[0]
            assert row.tokens[row.documents != 0][-2:].tolist() == [SEP, CLS]
    within = [(a, b, row) for a, b, row in pairs if b and EOS not in row.tokens]
    assert {int(row.label) for _, _, row in within} == {0, 1}
    for a, b, row in within:
        assert (b[0] - a[-1] == (-1 if row.backward else 1)) == (row.label == 0)
