"""A Transformer's word vectors are its token embeddings alone."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.stats import spearmanr
from support import write_rows

import pretrax
from pretrax.evaluation.words import whole_words


@pytest.mark.parametrize("preset", ["bert", "gpt2", "albert"])
def test_similarity_and_neighbours_ignore_positions(run_of, tmp_path, preset):
    model = pretrax.load(run_of(preset))
    table = np.asarray(model.weights["backbone.embeddings.tokens"])
    single_words = whole_words(model.features)
    words = ["lantern", "questioned", "cats", "sailors", *single_words[:8]]

    def compute_cosine(*pair):
        encodings = [model.tokenizer.encode(f" {w}", add_special_tokens=False) for w in pair]
        first, second = (table[encoding.ids].mean(0) for encoding in encodings)
        return first @ second / np.linalg.norm(first) / np.linalg.norm(second)

    pairs = list(pairwise(words))
    rows = [{"word1": a, "word2": b, "score": index} for index, (a, b) in enumerate(pairs)]
    score = pretrax.evaluate(model, write_rows(tmp_path / "pairs.jsonl", rows))[0]
    expected = spearmanr(range(len(pairs)), [compute_cosine(*pair) for pair in pairs])[0]
    assert score["value"] == pytest.approx(expected)
    for neighbour in model.neighbours("lantern", 3):
        expected = compute_cosine("lantern", neighbour["word"])
        assert neighbour["cosine"] == pytest.approx(expected, abs=1e-5)
