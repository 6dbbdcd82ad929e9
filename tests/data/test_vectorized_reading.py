"""Reading a batch at once gives the rows that reading them one by one gives."""

import hashlib
from dataclasses import dataclass

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import EOS

from pretrax import PretraxError
from pretrax.data.batches import TrainingBatches, ValidationBatches
from pretrax.data.layouts import Framed, Layout, Packed, Piece, Stream
from pretrax.data.pairs import Pairs, ReusedPairs
from pretrax.data.row_order import interleave_sources, shuffle_positions
from pretrax.data.seeding import create_generators, create_seeds
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary

VOCABULARY = Vocabulary(10_000)


def create_store(document_count, sentence_count):
    """Return a store whose sentences have 1 to 23 tokens, with ids that count up from 100."""
    token_ids = iter(range(100, 10_000))
    documents = []
    for document in range(document_count):
        sizes = [(7 * document + 5 * index**2) % 23 + 1 for index in range(sentence_count)]
        sizes = sizes[: sentence_count - document % sentence_count]
        documents.append([[next(token_ids) for _ in range(size)] for size in sizes])
    return TokenStore.from_ids(documents, EOS)


def compute_digest(layout):
    sources = [(create_store(60, 9), 0.7), (create_store(1, 400), 0.3)]
    batches = list(TrainingBatches(sources, layout, 12, seed=5 + 2**32).between(1001, 1012))
    batches += [batch for batch, _ in ValidationBatches(create_store(9, 7), layout, 16, 10**6)]
    digest = hashlib.sha256()
    for batch in batches:
        for values in batch[:-1]:
            digest.update(f"{values.dtype}{values.tolist()}".encode())
    return digest.hexdigest()[:12]


# Computed by release 0.5.1. Its runs resume correctly only while these stay the same.
STORED_DIGESTS = [
    (Packed(VOCABULARY, 17, overlap=1), "c73667564be2"),
    (Stream(VOCABULARY, 17, overlap=1), "5a611f2da79a"),
    (Framed(VOCABULARY, 16), "a430019f7a90"),
    (Framed(VOCABULARY, 16, whole_sentences=True), "b1ae2e6270b8"),
    (Pairs(VOCABULARY, 24, "nsp"), "2f0a647c7656"),
    (Pairs(VOCABULARY, 24, "sop"), "7e2b99b1811d"),
    (Pairs(VOCABULARY, 24, "none", cls_last=True), "f63b3b82f245"),
    (ReusedPairs(VOCABULARY, 24, reused=8, both_directions=True), "bce82ea69076"),
]


@pytest.mark.parametrize(("layout", "expected"), STORED_DIGESTS)
def test_batches_are_those_of_stored_runs(layout, expected):
    assert compute_digest(layout) == expected


@given(st.lists(st.integers(0, 2**70), max_size=3), st.lists(st.integers(0, 2**32 - 1), max_size=4))
def test_generators_have_the_state_of_default_rng(prefix, row_ids):
    generators = create_generators(create_seeds(prefix, np.array(row_ids)))
    for generator, row_id in zip(generators, row_ids, strict=True):
        expected = np.random.default_rng((*prefix, row_id))
        assert generator.bit_generator.state == expected.bit_generator.state


@given(
    st.lists(st.floats(1e-4, 1e4), min_size=1, max_size=4),
    st.integers(0, 2**32 - 1),
    st.integers(0, 2**44),
)
def test_the_row_order_is_that_of_grain(weights, seed, first_position):
    shuffled = grain.MapDataset.range(5000).shuffle(seed).repeat()
    datasets = [shuffled.map(lambda row, i=i: (i, row)) for i in range(len(weights))]
    mixture = grain.MapDataset.mix(datasets, weights)
    positions = first_position + np.arange(30)
    sources, source_positions = interleave_sources(positions, weights)
    rows = shuffle_positions(source_positions, 5000, seed)
    assert list(zip(sources, rows, strict=True)) == [mixture[int(i)] for i in positions]


TEXT_RANGES = st.slices(80).map(lambda indices: range(80)[indices])


@given(st.lists(st.builds(Piece, TEXT_RANGES | st.integers(1, 9), st.integers(0, 2)), max_size=4))
def test_assemble_matches_a_loop_over_tokens(pieces):
    store = create_store(20, 1)
    store.word_starts[::3] = False
    expected = []
    document_id = 1
    for content, segment in pieces:
        if isinstance(content, int):
            expected.append((content, document_id, True, segment))
            continue
        for index in content:
            document_id = sum(store.documents <= index)
            expected.append((store.tokens[index], document_id, store.word_starts[index], segment))
    expected += [(VOCABULARY.pad, 0, True, 0)] * (320 - len(expected))
    row = Packed(VOCABULARY, 320).assemble(store, *pieces)
    assert list(zip(*row[:4], strict=True)) == expected


def test_pieces_longer_than_the_row_are_rejected():
    with pytest.raises(PretraxError, match="9 tokens in a row of length 8"):
        Packed(VOCABULARY, 8).assemble(create_store(3, 3), Piece(range(8)), Piece(1))


@dataclass(frozen=True)
class CustomLayout(Layout):
    def count(self, store):
        return 9000

    def read(self, store, index, rng):
        return self.blank()._replace(extras=np.array([index, rng.spawn(1)[0].random()]))


@dataclass(frozen=True)
class CustomPacked(Packed):
    def read(self, store, index, rng):
        row = super().read(store, index, rng)
        return row._replace(extras=np.array([index, rng.spawn(1)[0].random()]))


@pytest.mark.parametrize("layout", [CustomLayout(VOCABULARY, 4), CustomPacked(VOCABULARY, 4)])
def test_a_subclass_read_is_called_with_each_rows_generator(layout):
    sources = [(create_store(30, 9), 1), (create_store(20, 9), 2)]
    [batch] = TrainingBatches(sources, layout, 8, seed=3).between(11, 12, [2, 5, 6])
    expected = [np.random.default_rng((3, 11, slot)).spawn(1)[0].random() for slot in (2, 5, 6)]
    assert batch.extras[:, 1].tolist() == expected
