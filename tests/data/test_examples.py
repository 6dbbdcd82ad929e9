import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pretrax
from pretrax.data.examples import Example, ExampleRows, pack
from pretrax.data.framing import Frame


@given(st.lists(st.integers(1, 20), max_size=60))
def test_packing_keeps_every_item_and_leaves_no_room_for_a_later_one(sizes):
    rows = pack(sizes, 20)
    assert sorted(i for row in rows for i in row) == list(range(len(sizes)))
    for place, row in enumerate(rows):
        room = 20 - sum(sizes[i] for i in row)
        assert room >= 0
        assert all(sizes[i] > room for later in rows[place + 1 :] for i in later)


def test_a_row_numbers_its_texts_and_its_examples():
    two_texts = Example.joined([Example.of([7, 8]), Example.of([9]).marked(0, 3)])
    rows = ExampleRows.of([[two_texts, Example.of([6, 6])]], rows=2, length=6)
    assert rows.positions[0].tolist() == [0, 1, 0, 0, 1, 0]
    assert rows.documents[0].tolist() == [1, 1, 2, 3, 3, 0]
    assert rows.examples[0].tolist() == [1, 1, 1, 2, 2, 0]
    assert rows.labels[rows.marks].tolist() == [3]
    assert not np.any([field[1] for field in rows])


@pytest.mark.parametrize("preset", ["modern", "bert", "xlnet"])
def test_a_frame_adds_what_the_tokenizer_would(run_of, preset):
    tokenizer = pretrax.load(run_of(preset)).tokenizer
    frame = Frame(tokenizer)
    for texts in (["The cat"], ["The cat", "painted a lantern."]):
        ids, expected = frame.ids(texts), tokenizer.encode(*texts)
        example, start = frame.around(*ids)
        assert (example.tokens.tolist(), example.segments.tolist()) == (
            expected.ids,
            expected.type_ids,
        )
        assert expected.ids[start : start + len(ids[-1])] == ids[-1]
