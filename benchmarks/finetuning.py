"""Fine-tunes a small BERT beside the same recipe in Transformers.

    python benchmarks/finetuning.py tasks/mr tasks/stsb tasks/ewt_pos [--seeds 3]

Each run has a fresh process and an empty compilation cache. The clock leaves out imports, and
covers loading, tokenizing, compiling, training, validating and the test. Needs the `peers` extra.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from step_speed import in_fresh_process

MODEL, RATE = "google/bert_uncased_L-2_H-128_A-2", 2.4e-4


def ours(imported: Path, task: Path, seed: int) -> tuple[float, float]:
    import scipy.stats  # noqa: F401  (both are otherwise imported on first use)
    import tensorboardX  # noqa: F401

    from pretrax.api import finetune
    from pretrax.terminal import console

    console.quiet = True
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PRETRAX_CACHE"] = f"{folder}/cache"
        started = time.perf_counter()
        result = finetune(
            imported, task, f"{folder}/run", {"train.seed": seed, "optimizer.lr": RATE}
        )
        return result["test"][0]["value"], time.perf_counter() - started


def theirs(imported: Path, task: Path, seed: int) -> tuple[float, float]:
    import peer_recipes
    import transformers.models.bert.modeling_bert

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    started = time.perf_counter()
    return peer_recipes.finetune(MODEL, task, seed, RATE), time.perf_counter() - started


def main() -> None:
    import pretrax
    from pretrax.allocator import tune_allocator

    tune_allocator()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="+", type=Path, help="folders of train, dev and test files")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    print("| Task | Pretrax, test scores | Transformers | Pretrax, s | Transformers, s | Ratio |")
    print("|---|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        pretrax.import_model(MODEL, imported := Path(folder, "imported"))
        for task in args.tasks:
            runs = [
                [in_fresh_process(side, imported, task, seed) for side in (ours, theirs)]
                for seed in range(args.seeds)
            ]
            sides = list(zip(*runs, strict=True))
            scores = " | ".join(", ".join(f"{score:.3f}" for score, _ in side) for side in sides)
            fast, peer = (statistics.median(seconds for _, seconds in side) for side in sides)
            print(
                f"| `{task.name}` | {scores} | {fast:.1f} | {peer:.1f} | {peer / fast:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
