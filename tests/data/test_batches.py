import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import EOS

from pretrax.data.batches import TrainingBatches, ValidationBatches
from pretrax.data.layouts import Packed, Stream
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary

PACKED, STREAM = Packed(Vocabulary(9999), 4), Stream(Vocabulary(9999), 4)


def counting(rows, first=100):
    """A store whose row i starts with the id first + 4i."""
    return TokenStore.from_ids([[list(range(first, first + 4 * rows - 1))]], EOS)


def indices(batch):
    return ((batch.tokens[:, 0] - 100) // 4).tolist()


def test_each_epoch_visits_every_row_once_in_an_order_set_by_the_seed():
    def epochs(seed):
        batches = TrainingBatches([(counting(20), 1)], PACKED, 5, seed)
        return np.reshape([indices(batch) for batch in batches.between(0, 12)], (3, 20))

    assert (np.sort(epochs(0)) == np.arange(20)).all()
    assert (epochs(0) == epochs(0)).all()
    assert len(np.unique(np.concatenate([epochs(0), epochs(1)]), axis=0)) == 6


@pytest.mark.parametrize("layout", [PACKED, STREAM])
def test_any_part_of_any_batch_is_read_without_replaying_the_rest(layout):
    batches = TrainingBatches([(counting(50), 1)], layout, 6, seed=0)
    step = 2_000_000_000
    [whole] = batches.between(step, step + 1)
    assert indices(batches.at(step, range(2, 4))) == indices(whole)[2:4]


@given(st.integers(1, 40), st.integers(1, 5))
def test_a_stream_continues_exactly_when_it_says_so_and_covers_the_text(rows, batch_size):
    batches = TrainingBatches([(counting(rows), 1)], STREAM, batch_size, seed=0)
    steps = [batches.at(step) for step in range(-(-rows // batch_size))]
    read, continues = np.array([*map(indices, steps)]), np.array([b.continues for b in steps])
    assert not continues[0].any()
    assert (continues[1:] == (np.diff(read, axis=0) == 1)).all()
    assert set(read.ravel()) == set(range(rows))


@pytest.mark.parametrize("layout", [PACKED, STREAM])
def test_a_mixture_draws_rows_by_weight_not_by_size(layout):
    sources = [(counting(10), 0.75), (counting(200, first=5000), 0.25)]
    batches = TrainingBatches(sources, layout, 5, seed=0)
    firsts = np.concatenate([batches.at(step).tokens[:, 0] for step in range(200)])
    assert np.mean(firsts < 5000) == pytest.approx(0.75, abs=0.01)


@given(st.sampled_from([PACKED, STREAM]), st.integers(1, 70), st.integers(1, 9))
def test_validation_reads_each_row_once_at_any_batch_size(layout, rows, batch_size):
    read, previous = [], None
    for batch, numbers in ValidationBatches(counting(rows), layout, batch_size, 10**6):
        real = batch.documents.any(1)
        assert len(real) == batch_size
        assert np.array(indices(batch))[real].tolist() == numbers[real].tolist()
        if batch.continues.any():
            assert (numbers == previous + 1)[batch.continues].all()
        read, previous = read + numbers[real].tolist(), numbers
    assert sorted(read) == list(range(rows))


def test_a_long_validation_text_is_sampled_evenly():
    [(batch, _)] = ValidationBatches(counting(100), PACKED, 5, most_tokens=20)
    assert indices(batch) == [0, 20, 40, 60, 80]
