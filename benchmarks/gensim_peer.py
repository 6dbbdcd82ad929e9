"""gensim, which has no build for our Python, in the environment that `make gensim` sets up."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

PYTHON = Path(__file__).parents[1] / ".venv-gensim/bin/python"


def ask(function: Callable, *arguments: object) -> Any:
    """Calls one of the functions below in that environment. Paths arrive as text."""
    if not PYTHON.exists():
        raise SystemExit("gensim is not set up. Run `make gensim`.")
    command = [PYTHON, __file__, function.__name__, json.dumps(arguments, default=str)]
    return json.loads(subprocess.check_output(command))


def train(preset: str, words: str, subsampling: float, vectors: str) -> float:
    """Writes the vectors, and returns the seconds of training."""
    skipping, cores = preset == "skipgram", len(os.sched_getaffinity(0))
    model = models.Word2Vec(
        sg=skipping, alpha=0.025 if skipping else 0.05, sample=subsampling, workers=cores
    )
    model.build_vocab(corpus_file=words)
    started = time.perf_counter()
    model.train(corpus_file=words, total_words=model.corpus_total_words, epochs=3)
    seconds = time.perf_counter() - started
    model.wv.save_word2vec_format(vectors)
    return seconds


def correlations(vectors: str, similarities: list[str]) -> list[float]:
    loaded = models.KeyedVectors.load_word2vec_format(vectors)
    return [loaded.evaluate_word_pairs(file)[1].statistic for file in similarities]


def vector_and_neighbours(vectors: str, word: str) -> tuple[list[float], list[str]]:
    loaded = models.KeyedVectors.load_word2vec_format(vectors)
    return loaded[word].tolist(), [near for near, _ in loaded.most_similar(word)]


if __name__ == "__main__":
    from gensim import models

    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
