import numpy as np
from gensim_peer import ask, vector_and_neighbours
from support import train

import pretrax


def test_gensim_loads_exported_vectors_and_finds_the_same_neighbours(tmp_path, corpus):
    text = {key: corpus[key] for key in ("data.train", "data.valid")}
    # At the default rate, so few words diverge without subsampling.
    settings = {"objective.subsampling": None, "train.batch_size": 1, "optimizer.lr": 0.02}
    train(tmp_path / "run", text | settings, "skipgram")
    pretrax.export(tmp_path / "run", tmp_path / "vectors.txt", vectors=True)
    ours = pretrax.load(tmp_path / "run")
    vector, near = ask(vector_and_neighbours, tmp_path / "vectors.txt", "cat")
    np.testing.assert_allclose(vector, ours.embed("cat"), atol=1e-6)
    words = [word for word in near if word != "."]
    assert [each["word"] for each in ours.neighbours("cat", 5)] == words[:5]
