"""Times each objective's training step beside its Transformers counterpart.

    python benchmarks/step_speed.py [--size race|small|base] [gpt2 bert ...]

Both sides have the same architecture and batch, AdamW with clipping, and no dropout, and compute
in float32 on the CPU; accelerator.py is the benchmark for a GPU. The sides
run in turn, each in a fresh process, and a side's figure is its median step. Pretrax is timed
through `pretrax.train` on made-up words, with its input pipeline, corruption and logging. The peer
is given one ready-made batch. Needs the `peers` extra.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

PRESETS: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "bert": {},
    "xlnet": {"objective.memory": 0, "objective.both_directions": False},
    "electra": {},
    "transformer_xl": {},
}
WARM_STEPS = 2
DOCUMENT_LENGTH = 100 * 21 + 1
"""The tokens in each document of the synthetic corpus."""


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    vocabulary: int
    length: int
    batch: int
    generator_size: float = 1 / 4
    mlp_dim: int | None = None
    dropout: float = 0.0
    isolate_documents: bool = False


BASE = {
    "gpt2": Shape(12, 768, 12, 50_257, 1024, 1),
    "bert": Shape(12, 768, 12, 30_522, 512, 2),
    "xlnet": Shape(12, 768, 12, 32_000, 512, 2),
    "electra": Shape(12, 768, 12, 30_522, 512, 2, 1 / 3),
    "transformer_xl": Shape(12, 512, 8, 262, 512, 2),
}
SIZES = {
    "race": dict.fromkeys(PRESETS, Shape(4, 128, 4, 4096, 128, 16)),
    "small": dict.fromkeys(PRESETS, Shape(4, 256, 4, 8192, 128, 32)),
    "base": BASE,
}


class Timing(NamedTuple):
    durations: list[float]
    flops: float = 0
    waiting: float = 0
    """The share of the time spent waiting for input."""


def create_synthetic_corpus(vocabulary: int, directory: Path) -> dict[str, str]:
    from tokenizers import Tokenizer, models, pre_tokenizers

    import pretrax
    from pretrax.data.settings import CONTROL_TOKENS

    words = [*CONTROL_TOKENS, ".", *(f"W{n}" for n in range(vocabulary - len(CONTROL_TOKENS) - 1))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    tokenizer.save(str(directory / "words.json"))
    drawn = np.random.default_rng(0).choice(words[len(CONTROL_TOKENS) + 1 :], (100, 100, 20))
    text = pretrax.texts(" ".join(f"{' '.join(line)}." for line in lines) for lines in drawn)
    return {"data.train": text, "data.tokenizer": str(directory / "words.json")}


def time_pretrax(preset: str, shape: Shape, steps: int) -> Timing:
    import pretrax
    from pretrax.allocator import tune_allocator
    from pretrax.terminal import console

    tune_allocator()
    console.quiet = True
    overrides = PRESETS[preset] | {
        "data.length": shape.length,
        **{f"model.{name}": getattr(shape, name) for name in ("layers", "width", "heads")},
        **({"objective.generator_size": shape.generator_size} if preset == "electra" else {}),
        "model.dropout": 0.0,
        "mesh.data": 1,
        "train.batch_size": shape.batch,
        "train.steps": WARM_STEPS + steps + 1,
        "train.log_every": 1,
        "train.valid_tokens": 1,
    }
    with tempfile.TemporaryDirectory() as name:
        config = pretrax.get_config(
            preset, overrides | create_synthetic_corpus(shape.vocabulary, Path(name))
        )
        result = pretrax.train(config, Path(name, "run"))
        lines = Path(name, "run", "metrics.jsonl").read_text().splitlines()
    # Results are read a step late, so the last two arrive together.
    clock = [json.loads(line)["seconds"] for line in lines][WARM_STEPS - 1 : -1]
    durations = [after - before for before, after in itertools.pairwise(clock)]
    waiting = result["input_wait_seconds"] / (len(lines) * statistics.mean(durations))
    return Timing(durations, result["flops"] / result["steps"], waiting)


def time_peer(preset: str, shape: Shape, steps: int) -> Timing:
    import peers

    take_step = peers.create_train_step(preset, shape, compiled=False)
    ends = []
    for _ in range(WARM_STEPS + steps):
        take_step()
        ends.append(time.perf_counter())
    return Timing([after - before for before, after in itertools.pairwise(ends[WARM_STEPS - 1 :])])


def measure_matmul_rate() -> float:
    from pretrax.training.costs import matrix_rate

    return matrix_rate()


def in_fresh_process(function: Callable, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_table(shapes: dict[str, Shape], steps: int, rounds: int) -> None:
    rate = in_fresh_process(measure_matmul_rate)
    print(f"A large matrix product runs at {rate / 1e9:,.0f} GFLOP/s.\n")
    print("| Preset | Pretrax, tokens/s | Transformers, tokens/s | Ratio | Share | Input waiting |")
    print("|---|--:|--:|--:|--:|--:|")
    for preset, shape in shapes.items():
        ours: list[Timing] = []
        theirs: list[Timing] = []
        for _ in range(rounds):
            ours.append(in_fresh_process(time_pretrax, preset, shape, steps))
            theirs.append(in_fresh_process(time_peer, preset, shape, steps))
        fast, peer, tokens = _median(ours), _median(theirs), shape.batch * shape.length
        cells = f"{tokens / fast:,.0f} | {tokens / peer:,.0f} | {peer / fast:.2f}x"
        shares = f"{ours[0].flops / fast / rate:.0%} | {max(t.waiting for t in ours):.2%}"
        print(f"| `{preset}` | {cells} | {shares} |", flush=True)


def _median(timings: Sequence[Timing]) -> float:
    return statistics.median(duration for timing in timings for duration in timing.durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("presets", nargs="*", default=list(PRESETS), help=", ".join(PRESETS))
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    os.environ |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    shapes = {preset: SIZES[args.size][preset] for preset in args.presets}
    print_table(shapes, args.steps, args.rounds)


if __name__ == "__main__":
    main()
