"""Kills runs at random moments, and checks that they end exactly as unbroken ones do.

    python benchmarks/kills.py [--kills 4] [clm mlm ...]

Every second kill waits for a checkpoint to be half written. Exits non-zero on any difference.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import pretrax
from pretrax.objectives.registry import BUILT_IN
from pretrax.terminal import console

SETTINGS = {
    "model.layers": 2,
    "model.width": 64,
    "model.dropout": 0.1,
    "data.length": 32,
    "train.batch_size": 8,
    "train.steps": 150,
    "train.log_every": 1,
    "train.valid_every": 40,
    "train.checkpoint_every": 7,
}


def losses(folder: Path) -> list[tuple]:
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(record["step"], record["loss"], record.get("valid_loss")) for record in records]


def kill(folder: Path, settings: dict, after_step: int, during_save: bool, delay: float) -> bool:
    """Returns whether the kill left a checkpoint half written."""
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "pretrax", "train", "--workdir", str(folder), *flags]
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    metrics = folder / "metrics.jsonl"

    def saving() -> bool:
        return any(folder.glob("checkpoints/*-tmp*"))

    def wait_until(ready: Callable[[], bool]) -> None:
        while not ready():
            if process.poll() is not None:
                raise SystemExit(f"The run ended by itself, with status {process.returncode}.")
            time.sleep(0.005)

    wait_until(lambda: metrics.exists() and metrics.read_bytes().count(b"\n") >= after_step)
    wait_until(lambda: saving() or not during_save)
    time.sleep(delay / 10 if during_save else delay)
    process.kill()
    process.wait()
    return saving()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("objectives", nargs="*", default=list(BUILT_IN))
    parser.add_argument("--kills", type=int, default=4, help="for each objective")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, console.quiet, failed = random.Random(args.seed), True, False

    print(
        "| Objective | Kills | During a save | Same losses | Same weights |\n|---|--:|--:|---|---|"
    )
    for name in args.objectives:
        settings = (
            SETTINGS
            | {"objective.name": name}
            | ({"objective.memory": 16} if name == "plm" else {})
        )
        with tempfile.TemporaryDirectory() as root:
            unbroken, broken = Path(root, "unbroken"), Path(root, "broken")
            pretrax.train(pretrax.get_config("modern", settings), unbroken)
            span = 120 // args.kills
            torn = sum(
                kill(
                    broken,
                    settings,
                    (i + 1) * span - rng.randrange(span // 3),
                    i % 2 == 1,
                    rng.random() / 5,
                )
                for i in range(args.kills)
            )
            pretrax.train(pretrax.get_config("modern", settings), broken)
            expected, actual = (pretrax.load(folder).weights for folder in (unbroken, broken))
            same_weights = all(np.array_equal(actual[key], expected[key]) for key in expected)
            same_losses = losses(broken) == losses(unbroken)
        failed |= not (same_losses and same_weights)
        print(f"| `{name}` | {args.kills} | {torn} | {same_losses} | {same_weights} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
