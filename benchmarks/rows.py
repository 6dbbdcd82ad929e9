"""Times the data loader alone, for every pretraining layout, in CPU time.

python benchmarks/rows.py [--train 'corpus/*.jsonl.gz'] [--shapes 512x1024 256x512]
"""

import argparse
import time

import numpy as np

from pretrax.data.batches import TrainingBatches
from pretrax.data.corpus import prepare
from pretrax.data.layouts import Framed, Layout, Packed, Stream
from pretrax.data.pairs import Pairs, ReusedPairs
from pretrax.data.settings import DataSettings
from pretrax.data.tokenizer import vocabulary_of
from pretrax.data.vocabulary import Vocabulary

FIRST_STEP = 1_000_000
TOKENS_PER_CASE = 20_000_000


def create_layouts(vocabulary: Vocabulary, length: int) -> dict[str, Layout]:
    return {
        "packed": Packed(vocabulary, length + 1, overlap=1),
        "stream": Stream(vocabulary, length + 1, overlap=1),
        "framed": Framed(vocabulary, length),
        "framed, whole sentences": Framed(vocabulary, length, whole_sentences=True),
        "pairs, NSP": Pairs(vocabulary, length, "nsp"),
        "pairs, SOP": Pairs(vocabulary, length, "sop"),
        "pairs, no task": Pairs(vocabulary, length, "none"),
        "reused pairs": ReusedPairs(vocabulary, length, length // 2, both_directions=True),
    }


def measure_tokens_per_second(batches: TrainingBatches) -> float:
    """Return the tokens, without padding, per second of CPU time summed over all threads."""
    step_count = min(200, TOKENS_PER_CASE // (batches.batch_size * batches.layout.length) + 1)
    token_count = 0
    start_time = time.process_time()
    for batch in batches.between(FIRST_STEP, FIRST_STEP + step_count):
        token_count += int(np.count_nonzero(batch.documents))
    return token_count / (time.process_time() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", help="the corpus (default: the built-in one)")
    parser.add_argument(
        "--shapes",
        nargs="+",
        default=["512x1024", "256x512", "2048x512"],
        help="batch shapes, each as BATCH_SIZExLENGTH",
    )
    args = parser.parse_args()
    corpus = prepare(DataSettings(train=args.train))
    vocabulary = vocabulary_of(corpus.tokenizer)
    store = corpus.train[0][0]
    cells: dict[str, list[str]] = {}
    for shape in args.shapes:
        batch_size, length = map(int, shape.split("x"))
        for name, layout in create_layouts(vocabulary, length).items():
            speeds = []
            for sources in ([(store, 1.0)], [(store, 0.6), (store, 0.3), (store, 0.1)]):
                batches = TrainingBatches(sources, layout, batch_size, seed=0)
                speeds.append(f"{measure_tokens_per_second(batches) / 1e6:.1f}")
            cells.setdefault(name, []).append(" / ".join(speeds))
    print("Million tokens/s per core: one source / a mixture of three\n")
    print(f"| Layout | {' | '.join(args.shapes)} |\n|---|{'--:|' * len(args.shapes)}")
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(row)} |")


if __name__ == "__main__":
    main()
