import numpy as np
import pytest

from pretrax.errors import PretraxError
from pretrax.training.given_vectors import _read


def test_a_word_keeps_its_first_vector(tmp_path):
    path = tmp_path / "words.vec"
    path.write_text("2 2\nthe 1 2\nthe\u00a0 3 4\n")
    assert _read(path, {"the"})["the"].tolist() == [1, 2]


def test_binary_vectors_are_refused_as_binary(tmp_path):
    path = tmp_path / "vectors.bin"
    path.write_bytes(b"1 4\nthe " + np.float32([0.1, -0.7, 0.3, 0.9]).tobytes() + b"\n")
    with pytest.raises(PretraxError, match="is a binary file"):
        _read(path, {"the"})
