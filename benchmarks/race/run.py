"""The race to equal quality: each peer and each of our configs in turn, for several seeds.

    python benchmarks/race/run.py --train 'corpus/*.jsonl.gz' --valid valid.jsonl.gz

Both sides get the same text, tokenizer, depth and width. The clock covers compiling, from an empty
cache, and training. A model that exports is judged as Transformers loads it. Needs `peers`.
"""

import argparse
import glob
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import peer
import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer

import pretrax

HERE = Path(__file__).parent
PEER_STEPS = 800
ENTRIES = {
    # our config: the peer, and whether it is judged on its export
    "llama": ("llama", True),
    "nanochat": ("llama", False),
    "modernbert": ("modernbert", False),
    "modernbert_stock": ("modernbert", True),
}
Result = dict[str, Any]


def trained_tokenizer(files: list[Path], folder: Path) -> Path:
    tokenizer = ByteLevelBPETokenizer()
    texts = (text for file in files for text in peer.read_texts(file))
    marks = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[EOS]"]
    tokenizer.train_from_iterator(texts, peer.VOCAB, special_tokens=marks, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def run_peer(
    name: str, rows: torch.Tensor, asked: tuple, seed: int, args: argparse.Namespace
) -> Result:
    steps = round(PEER_STEPS * args.share)
    model, curve = peer.train(name, rows, args.layers, args.width, steps, args.peer_lr, seed)
    loss = peer.judge(lambda ids: model(input_ids=ids).logits, *asked)
    return {"loss": loss, "seconds": curve[-1][0], "curve": curve}


def run_ours(name: str, asked: tuple, seed: int, args: argparse.Namespace) -> Result:
    config, (rival, exports) = pretrax.get_config(HERE / f"{name}.py"), ENTRIES[name]
    overrides = {
        **{f"data.{key}": getattr(args, key) for key in ("train", "valid", "tokenizer")},
        "model.layers": args.layers,
        "model.width": args.width,
        "model.heads": config.model.heads * args.width // config.model.width,
        "train.steps": round(config.train.steps * args.share * args.longer),
        "train.seed": seed,
        "train.log_every": 1,
        "train.valid_tokens": 1,
    }
    with tempfile.TemporaryDirectory() as folder:
        run, flags = Path(folder, "run"), [f"--config.{k}={v}" for k, v in overrides.items()]
        command = [sys.executable, "-m", "pretrax", "train", f"--config={HERE / name}.py", *flags]
        cold = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
        done = subprocess.run(
            [*command, f"--workdir={run}"], env=cold, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(done.stderr)
        if exports:
            pretrax.export(run, Path(folder, "export"))
            auto = hf.AutoModelForCausalLM if rival == "llama" else hf.AutoModelForMaskedLM
            model = auto.from_pretrained(Path(folder, "export"), dtype=torch.float32).eval()
            loss = peer.judge(lambda ids: model(input_ids=ids).logits, *asked)
        else:
            ours = pretrax.load(run)
            loss = peer.judge(
                lambda ids: torch.tensor(np.asarray(ours.logits(ids.numpy()))), *asked
            )
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        curve = [(line["seconds"], line["loss"]) for line in lines]
        seconds = json.loads((run / "result.json").read_text())["train_seconds"]
    return {"loss": loss, "seconds": seconds, "curve": curve}


def print_table(results: dict[str, list[Result]]) -> None:
    def seconds(name: str) -> float:
        return statistics.fmean(result["seconds"] for result in results[name])

    print("| Side | Loss of each seed | Mean | Seconds | Times sooner |\n|---|---|--:|--:|--:|")
    for name, runs in results.items():
        losses = [run["loss"] for run in runs]
        ratio = (
            f"{seconds(f'{ENTRIES[name][0]} peer') / seconds(name):.2f}x" if name in ENTRIES else ""
        )
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        print(
            f"| {name} | {each} | {statistics.fmean(losses):.3f} | {seconds(name):.1f} | {ratio} |"
        )


def plot(results: dict[str, list[Result]], file: str) -> None:
    """The first seed's training loss, as a mean of 15 steps; and each seed's judged loss."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    titles = {"llama": "Causal", "modernbert": "Masked"}
    panels = dict(zip(titles, figure.subplots(1, 2), strict=True))
    for name, runs in results.items():
        axes = panels[ENTRIES[name.removesuffix(" peer")][0]]
        smooth = np.lib.stride_tricks.sliding_window_view(runs[0]["curve"], 15, axis=0).mean(-1)
        (line,) = axes.plot(*smooth.T, label=name if name.endswith("peer") else f"{name}.py")
        ends = [(run["seconds"], run["loss"]) for run in runs]
        axes.plot(*zip(*ends, strict=True), "o", color=line.get_color())
    for name, axes in panels.items():
        axes.set(title=titles[name], xlabel="seconds", ylabel="nats a token", xlim=0, ylim=(4.2, 7))
        axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("entries", nargs="*", default=list(ENTRIES), help=", ".join(ENTRIES))
    add("--train", required=True, help="a glob of JSONL files")
    add("--valid", required=True, type=Path)
    add(
        "--tokenizer", type=Path, help="4,096 ids, from PAD, CLS, SEP, MASK, EOS (default: trained)"
    )
    add("--share", type=float, default=1.0, help="of every side's steps")
    add("--longer", type=float, default=1.0, help="multiplies our side's steps alone")
    add("--peer-lr", type=float, default=3e-3)
    add("--plot", help="a picture to write")
    for name, default in {"seeds": 3, "layers": 4, "width": 128}.items():
        add(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()

    files = sorted(map(Path, glob.glob(args.train)))  # noqa: PTH207
    results: dict[str, list[Result]] = {}
    with tempfile.TemporaryDirectory() as folder:
        args.tokenizer = args.tokenizer or trained_tokenizer(files, Path(folder))
        for rival, task in peer.TASK.items():
            if not (entries := [name for name in args.entries if ENTRIES[name][0] == rival]):
                continue
            rows = peer.read_rows(files, task, args.tokenizer)
            asked = peer.questions(args.valid, task, args.tokenizer)
            for seed in range(args.seeds):
                results.setdefault(f"{rival} peer", []).append(
                    run_peer(rival, rows, asked, seed, args)
                )
                for name in entries:
                    results.setdefault(name, []).append(run_ours(name, asked, seed, args))
                latest = {name: runs[-1] for name, runs in results.items()}
                figures = (
                    f"{n} {r['loss']:.3f} in {r['seconds']:.0f} s" for n, r in latest.items()
                )
                print(f"seed {seed}:", "; ".join(figures), file=sys.stderr, flush=True)
    print_table(results)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
