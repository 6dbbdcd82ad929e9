"""What each technique gains: the loss without it, on a part of the training text that is held out.

    python benchmarks/race/ablations.py --train 'corpus/*.jsonl.gz' --tokenizer tokenizer.json

Nothing is timed, so two runs go at once.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

MASKED = str(Path(__file__).with_name("modernbert.py"))
PLAIN = {
    "model.local_init": False,
    "optimizer.momentum": 0.95,
    "optimizer.muon_scale": "longer_side",
    "optimizer.beta1": 0.9,
    "optimizer.beta2": 0.95,
}
RUNS: list[tuple[str, dict[str, Any]]] = [
    ("modern", {}),
    ("modern", {"train.steps": 180}),
    ("modern", {"model.local_init": False}),
    ("modern", {"optimizer.momentum": 0.95}),
    ("modern", {"optimizer.muon_scale": "longer_side"}),
    ("modern", {"optimizer.beta1": 0.9, "optimizer.beta2": 0.95}),
    ("speedrun", {}),
    ("speedrun", {"model.bigrams": 0}),
    ("speedrun", {"model.value_embeddings": False}),
    ("speedrun", {"model.windows": 0}),
    (MASKED, {}),
    (MASKED, {"model.mix_neighbours": False}),
    (MASKED, {"model.windows": 0}),
    *(
        (preset, {"objective.name": name} | settings)
        for name in ("plm", "rtd", "memory_lm")
        for preset, settings in (("modern", PLAIN), ("modern", {}), ("speedrun", {}))
    ),
]


def row(shared: dict[str, Any], run: tuple[str, dict[str, Any]]) -> str:
    import pretrax
    from pretrax.allocator import tune_allocator
    from pretrax.terminal import console

    tune_allocator()
    console.quiet, (preset, settings) = True, run
    with tempfile.TemporaryDirectory() as folder:
        result = pretrax.train(pretrax.get_config(preset, shared | settings), folder)
    loss = result.get("valid_tokens_loss") or result["valid_generator_loss"]
    auc = f", AUC {result['valid_auc']:.2f}" if "valid_auc" in result else ""
    changes = ", ".join(f"{key}={value}" for key, value in settings.items())
    return f"| {Path(preset).name} | {changes} | {loss:.3f}{auc} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", required=True)
    parser.add_argument("--tokenizer", default="bpe")
    args = parser.parse_args()
    shared = {"data.train": args.train, "data.tokenizer": args.tokenizer}
    shared |= {"train.steps": 200, "train.valid_tokens": 60_000}
    print("| Config | Changes | Loss |\n|---|---|--:|")
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        for line in pool.map(partial(row, shared), RUNS):
            print(line, flush=True)


if __name__ == "__main__":
    main()
