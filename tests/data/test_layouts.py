import dataclasses

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import CLS, EOS, PAD, SEP, random_store

from pretrax.data.chunks import sentence_chunks
from pretrax.data.layouts import Framed, Packed
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary

VOCABULARY = Vocabulary(32)
STORES = st.builds(random_store, documents=st.integers(1, 6), seed=st.integers(0, 999))


def rows_of(layout, store):
    return [layout.read(store, i, np.random.default_rng(0)) for i in range(layout.count(store))]


def test_documents_are_joined_by_one_eos_each():
    [row] = rows_of(Packed(VOCABULARY, 9), TokenStore.from_ids([[[6, 7, 8]], [[9, 10]]], EOS))
    assert row.tokens.tolist() == [6, 7, 8, EOS, 9, 10, EOS, PAD, PAD]
    assert row.documents.tolist() == [1, 1, 1, 1, 2, 2, 2, 0, 0]


def test_twenty_tokens_at_length_eight_make_four_framed_rows():
    rows = rows_of(Framed(VOCABULARY, 8), TokenStore.from_ids([[list(range(6, 26))]], EOS))
    assert len(rows) == 4
    assert rows[0].tokens.tolist() == [CLS, 6, 7, 8, 9, 10, 11, SEP]
    assert rows[3].tokens.tolist() == [CLS, 24, 25, EOS, SEP, PAD, PAD, PAD]


@given(STORES, st.integers(4, 20), st.booleans())
def test_framed_rows_hold_every_token_once(store, length, whole_sentences):
    rows = rows_of(Framed(VOCABULARY, length, whole_sentences), store)
    real = [row.tokens[row.documents != 0] for row in rows]
    assert all((tokens[0], tokens[-1]) == (CLS, SEP) and len(tokens) > 2 for tokens in real)
    assert np.concatenate([tokens[1:-1] for tokens in real]).tolist() == store.tokens.tolist()


@given(STORES, st.integers(2, 20))
def test_overlapping_rows_make_every_token_but_the_first_a_target_once(store, length):
    rows = rows_of(Packed(VOCABULARY, length, overlap=1), store)
    targets = np.concatenate([row.tokens[1:][row.documents[1:] != 0] for row in rows])
    assert targets.tolist() == store.tokens[1:].tolist()


@given(STORES, st.integers(2, 20), st.booleans())
def test_chunks_split_only_sentences_that_are_too_long(store, room, across):
    cuts = sentence_chunks(store, room, across)
    assert (cuts[0], cuts[-1]) == (0, len(store.tokens))
    spare = 0 if across else np.isin(cuts[1:], store.documents)
    assert (np.diff(cuts) > 0).all() and (np.diff(cuts) <= room + spare).all()
    assert across or set(store.documents) <= set(cuts)
    for cut in set(cuts) - set(store.sentences):
        after = store.sentences.searchsorted(cut)
        assert store.sentences[after] - store.sentences[after - 1] > room


def test_chunks_on_disk_are_those_in_memory(tmp_path):
    store = random_store()
    for _ in range(2):
        on_disk = sentence_chunks(dataclasses.replace(store, folder=tmp_path), 7, False)
        np.testing.assert_array_equal(on_disk, sentence_chunks(store, 7, False))
    assert len(list(tmp_path.iterdir())) == 1
