"""Trains each objective in float32 and in bfloat16, and compares the gap with the seed noise.

    python benchmarks/precision.py --train GLOB [--preset modern] [--workers N] [clm mlm ...]

float32 is trained with several seeds, and bfloat16 with the first. It exits with an error if that
seed's two validation losses differ by more than the range of the float32 losses.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import pretrax

OBJECTIVES = ("clm", "mlm", "plm", "rtd", "memory_lm")
PRECISIONS = ("float32", "bfloat16")


def train_seeds(arguments: argparse.Namespace, objective: str, precision: str) -> list[float]:
    """Return the final validation loss of each seed."""
    from pretrax.terminal import console

    console.quiet = True
    overrides = {
        "objective.name": objective,
        "model.precision": precision,
        "data.train": arguments.train,
        "train.steps": arguments.steps,
        "train.valid_tokens": 50_000,
    }
    losses = []
    seed_count = arguments.seeds if precision == "float32" else 1
    for seed in range(seed_count):
        config = pretrax.get_config(arguments.preset, overrides | {"train.seed": seed})
        with tempfile.TemporaryDirectory() as directory:
            losses.append(pretrax.train(config, directory)["valid_loss"])
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("objectives", nargs="*", default=OBJECTIVES)
    parser.add_argument("--train", required=True, help="the corpus")
    parser.add_argument("--preset", default="modern")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    print("| Objective | float32 | bfloat16 | Difference | Range over float32 seeds |")
    print("|---|--:|--:|--:|--:|")
    failures = []
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as executor:
        futures = {
            objective: [executor.submit(train_seeds, arguments, objective, p) for p in PRECISIONS]
            for objective in arguments.objectives
        }
        for objective, pair in futures.items():
            float32_losses, (bfloat16_loss,) = (future.result() for future in pair)
            difference = bfloat16_loss - float32_losses[0]
            seed_range = max(float32_losses) - min(float32_losses)
            print(
                f"| `{objective}` | {float32_losses[0]:.4f} | {bfloat16_loss:.4f} "
                f"| {difference:+.4f} | {seed_range:.4f} |",
                flush=True,
            )
            if not abs(difference) <= seed_range:
                failures.append(objective)
    if failures:
        raise SystemExit(f"bfloat16 is outside the seed noise for: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
