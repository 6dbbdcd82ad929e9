"""Word vectors beside gensim's, on the same lower-cased words and the same cores.

    python benchmarks/word_vectors.py --train 'corpus/*.jsonl.gz' --valid FILE wordsim353.tsv ...

Each preset runs as it is: 100 features, and for word2vec 3 epochs. The clock covers compiling and
counting, from an empty cache, and training. On both sides it leaves out tokenizing and building the
vocabulary. gensim reads our tokens from a file, which is its fastest way. It also loads our export,
and scores both sides. Needs `make gensim`.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from gensim_peer import ask, correlations, train
from step_speed import in_fresh_process

LONGEST_LINE = 10_000
"""gensim drops the rest."""
GENSIMS_SUBSAMPLING = 1e-3
"""It runs with this, its default, and with ours."""


def ours(preset: str, data: dict[str, str], folder: Path) -> float:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")
    import pretrax
    from pretrax.allocator import tune_allocator
    from pretrax.api import checked
    from pretrax.data.corpus import prepare
    from pretrax.terminal import console

    tune_allocator()
    console.quiet, config = True, checked(pretrax.get_config(preset, data))
    corpus = prepare(config.data)
    with (folder / "words.txt").open("w", encoding="utf-8") as file:
        store = corpus.train[0][0]
        for ids in np.split(store.tokens, store.documents[1:-1]):
            words = [corpus.tokenizer.id_to_token(index) for index in ids[ids > 5].tolist()]
            lines = (words[i : i + LONGEST_LINE] for i in range(0, len(words), LONGEST_LINE))
            file.writelines(" ".join(line) + "\n" for line in lines)
    started = time.perf_counter()
    result = pretrax.train(config.to_dict(), folder / "run")
    seconds = time.perf_counter() - started if preset == "glove" else result["train_seconds"]
    pretrax.export(folder / "run", folder / "vectors.txt", vectors=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("similarities", nargs="+", type=Path, help="two words and a score a line")
    parser.add_argument("--train", required=True)
    parser.add_argument("--valid", required=True)
    parser.add_argument(
        "--presets", nargs="+", default=["skipgram", "cbow", "glove", "counts:ppmi"]
    )
    args = parser.parse_args()

    def print_row(side: str, vectors: Path, seconds: float) -> None:
        scores = (f"{score:.3f}" for score in ask(correlations, vectors, args.similarities))
        print(f"| {side} | {' | '.join(scores)} | {seconds:.1f} |", flush=True)

    print(f"| Side | {' | '.join(file.stem for file in args.similarities)} | Seconds |")
    print("|---" + "|--:" * (len(args.similarities) + 1) + "|")
    cache = tempfile.TemporaryDirectory()
    os.environ["PRETRAX_CACHE"] = cache.name
    for preset in args.presets:
        with tempfile.TemporaryDirectory() as name:
            data = {"data.train": args.train, "data.valid": args.valid}
            seconds = in_fresh_process(ours, preset, data, folder := Path(name))
            print_row(f"`{preset}`", folder / "vectors.txt", seconds)
            if preset in ("skipgram", "cbow"):
                settings = json.loads((folder / "run" / "config.json").read_text())["objective"]
                words, theirs = folder / "words.txt", folder / "gensim.txt"
                for share in sorted({GENSIMS_SUBSAMPLING, settings["subsampling"]}):
                    seconds = ask(train, preset, words, share, theirs)
                    print_row(f"gensim, subsampling {share:g}", theirs, seconds)


if __name__ == "__main__":
    main()
