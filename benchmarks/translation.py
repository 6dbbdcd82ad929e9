"""Translation beside Transformers: training to a BLEU score, and decoding with t5-small.

    python benchmarks/translation.py FOLDER [train] [decode]

The folder holds train.tsv, dev.tsv and test.tsv: a header, then English, a tab and German.

`train`: the preset `transformer:small`, and a Marian model of its size and tokenizer, with batches
of like lengths. The clock covers compiling, from an empty cache, and training. Both use 4 beams.
`decode`: test sentences, sorted by length for the peer. Each side has a fresh process, and is timed
after a call that warms it up. Exits non-zero if the texts differ. Needs the `peers` extra.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import sacrebleu
from generation import timed
from step_speed import in_fresh_process

T5, PREFIX = "google-t5/t5-small", "translate English to German: "
SENTENCES, BATCH, TOKENS = 256, 32, 64
PEER_PAIRS_A_STEP = 96


def read(file: Path) -> tuple[list[str], list[str]]:
    rows = [line.split("\t") for line in file.read_text(encoding="utf-8").splitlines()[1:]]
    return [row[0] for row in rows], [row[1] for row in rows]


def peer_texts(model: Any, tokenizer: Any, sources: list[str], beams: int) -> list[str]:
    order, texts = sorted(sources, key=lambda text: len(tokenizer(text)["input_ids"])), []
    for start in range(0, len(order), BATCH):
        inputs = tokenizer(order[start : start + BATCH], padding=True, return_tensors="pt")
        ids = model.eval().generate(**inputs, num_beams=beams, max_new_tokens=TOKENS)
        texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
    written = dict(zip(order, texts, strict=True))
    return [written[source].strip() for source in sources]


def train_ours(
    folder: Path, scratch: Path, split: str, overrides: dict[str, Any]
) -> tuple[list[str], float]:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "compiled")
    import pretrax
    from pretrax.allocator import tune_allocator

    tune_allocator()
    data = {"data.train": folder / "train.tsv", "data.valid": folder / "dev.tsv"}
    result = pretrax.train(
        pretrax.get_config("transformer:small", data | overrides), scratch / "run"
    )
    pretrax.export(scratch / "run", scratch / "export")
    return pretrax.translate(scratch / "run", folder / f"{split}.tsv")["texts"], result[
        "train_seconds"
    ]


def train_peer(
    folder: Path, scratch: Path, split: str, epochs: int, rate: float, seed: int
) -> tuple[list[str], float]:
    """It takes our export's config and tokenizer, and none of its weights."""
    import torch
    import transformers as hf

    hf.set_seed(seed)
    config = hf.AutoConfig.from_pretrained(scratch / "export")
    config.dropout = 0.1
    config.init_std = 0.5 * config.d_model**-0.5  # better than its default at this width
    model, tokenizer = (
        hf.MarianMTModel(config).train(),
        hf.AutoTokenizer.from_pretrained(scratch / "export"),
    )
    sides = [tokenizer(side, truncation=True)["input_ids"] for side in read(folder / "train.tsv")]
    sizes, batches = np.array([[len(ids) for ids in side] for side in sides]).max(0), []
    for _ in range(epochs):
        order = np.argsort(sizes + np.random.uniform(0, 2, len(sizes)))
        parts = np.array_split(order, len(order) // PEER_PAIRS_A_STEP)
        batches += [parts[index] for index in np.random.permutation(len(parts))]
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.98), 1e-9, 0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / (0.1 * len(batches)), 1, (1 - step / len(batches)) / 0.7),
    )
    started = time.perf_counter()
    for pairs in batches:
        source, target = (
            torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(side[i]) for i in pairs], True, config.pad_token_id
            )
            for side in sides
        )
        inputs = model.prepare_decoder_input_ids_from_labels(target)
        logits = model(source, source != config.pad_token_id, inputs, use_cache=False).logits
        torch.nn.functional.cross_entropy(
            logits.flatten(0, 1),
            target.flatten(),
            ignore_index=config.pad_token_id,
            label_smoothing=0.1,
        ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    seconds = time.perf_counter() - started
    return peer_texts(model, tokenizer, read(folder / f"{split}.tsv")[0], 4), seconds


def decode_ours(run: Path, sources: list[str], beams: int) -> tuple[list[str], list[float]]:
    import pretrax

    if not run.exists():
        pretrax.import_model(T5, run)
    model = pretrax.load(run)
    return timed(lambda: model.translate(sources, beams, tokens=TOKENS), 2)


def decode_peer(sources: list[str], beams: int) -> tuple[list[str], list[float]]:
    import transformers as hf

    model, tokenizer = (
        hf.AutoModelForSeq2SeqLM.from_pretrained(T5),
        hf.AutoTokenizer.from_pretrained(T5),
    )
    peer_texts(model, tokenizer, sources[:2], beams)
    return timed(lambda: peer_texts(model, tokenizer, sources, beams), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=["train", "decode"])
    parser.add_argument("--split", default="test")
    parser.add_argument("--peer-lr", type=float, default=2e-3)
    for name, default in {"peer-epochs": 6, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    sources, references = read(args.folder / f"{args.split}.tsv")
    with tempfile.TemporaryDirectory() as scratch:
        if "train" in args.jobs:
            places = args.folder, Path(scratch), args.split
            sides = {
                "Pretrax": in_fresh_process(train_ours, *places, {"train.seed": args.seed}),
                "Marian": in_fresh_process(
                    train_peer, *places, args.peer_epochs, args.peer_lr, args.seed
                ),
            }
            print("| Side | BLEU | chrF | Seconds |\n|---|--:|--:|--:|")
            for name, (texts, seconds) in sides.items():
                bleu, chrf = (
                    f(texts, [references]).score
                    for f in (sacrebleu.corpus_bleu, sacrebleu.corpus_chrf)
                )
                print(f"| {name} | {bleu:.1f} | {chrf:.1f} | {seconds:.0f} |", flush=True)
        if "decode" in args.jobs:
            print(
                "| Beams | Pretrax, s | Transformers, s | Ratio | First call, s |\n"
                + "|--:" * 5
                + "|"
            )
            for beams in (1, 4):
                some = [PREFIX + source for source in sources[:SENTENCES]]
                ours, (first, second) = in_fresh_process(
                    decode_ours, Path(scratch, "t5"), some, beams
                )
                theirs, (peer,) = in_fresh_process(decode_peer, some, beams)
                print(
                    f"| {beams} | {second:.1f} | {peer:.1f} | {peer / second:.2f}x | {first:.1f} |",
                    flush=True,
                )
                if differing := [
                    pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]
                ]:
                    raise SystemExit(f"{len(differing)} texts differ, such as {differing[0]}.")


if __name__ == "__main__":
    main()
