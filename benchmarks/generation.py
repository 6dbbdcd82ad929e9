"""Greedy generation with GPT-2 124M beside Transformers, and optionally its perplexity.

    python benchmarks/generation.py [--text corpus/valid.jsonl.gz]

Prompts have unequal lengths. A side's figure is its best of three calls, after one that warms it
up, each side in a fresh process. Exits non-zero if the texts differ. Needs the `peers` extra.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from step_speed import in_fresh_process
from xopen import xopen

MODEL, TOKENS, WINDOW = "openai-community/gpt2", 64, 1024
SENTENCE = (
    "The harbour froze in January, so the ferries stayed where they were, and the people of the "
    "islands had to find another way to reach the market in the town"
)


def timed(call: Callable[[], Any], repeats: int) -> tuple[Any, list[float]]:
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - started)
    return result, seconds


def our_texts(run: str, prompts: list[str]) -> tuple[list[str], list[float]]:
    import pretrax
    from pretrax.allocator import tune_allocator

    tune_allocator()
    model = pretrax.load(run)
    return timed(lambda: model.generate(prompts, TOKENS, temperature=0), 4)


def peer() -> tuple[Any, Any]:
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    tokenizer = hf.AutoTokenizer.from_pretrained(
        MODEL, padding_side="left", pad_token="<|endoftext|>"
    )
    return hf.GPT2LMHeadModel.from_pretrained(MODEL).eval(), tokenizer


def their_texts(prompts: list[str]) -> tuple[list[str], list[float]]:
    model, tokenizer = peer()

    def generate() -> list[str]:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return timed(generate, 4)


def our_perplexity(run: str, file: str) -> tuple[float, list[float]]:
    import pretrax
    from pretrax.allocator import tune_allocator

    tune_allocator()
    model = pretrax.load(run)
    return timed(
        lambda: pretrax.evaluate(model, "likelihood", text=file, tokens=10**9)[0]["value"], 1
    )


def their_perplexity(file: str) -> tuple[float, list[float]]:
    from peer_recipes import perplexity

    with xopen(file, encoding="utf-8") as lines:
        texts, loaded = [json.loads(line)["text"].strip() for line in lines], peer()
    return timed(lambda: perplexity(*loaded, texts, WINDOW, WINDOW // 2), 1)


def main() -> None:
    import pretrax

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", help="a JSONL file to measure perplexity on instead")
    args, differ = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as run:
        pretrax.import_model(MODEL, run)
        if args.text:
            print(
                "Pretrax: {:.4f} in {[0]:.0f} s".format(
                    *in_fresh_process(our_perplexity, run, args.text)
                )
            )
            print(
                "Transformers: {:.4f} in {[0]:.0f} s".format(
                    *in_fresh_process(their_perplexity, args.text)
                )
            )
            return
        print("| Batch | Pretrax, tokens/s | Transformers | Ratio | First call, s | Same text |")
        print("|--:|--:|--:|--:|--:|---|")
        for rows in (1, 16):
            prompts = [SENTENCE.rsplit(" ", row)[0] for row in range(rows)]
            ours, fast = in_fresh_process(our_texts, run, prompts)
            theirs, slow = in_fresh_process(their_texts, prompts)
            a, b = (rows * TOKENS / min(seconds[1:]) for seconds in (fast, slow))
            print(
                f"| {rows} | {a:.0f} | {b:.0f} | {a / b:.2f}x | {fast[0]:.1f} | {ours == theirs} |",
                flush=True,
            )
            differ |= ours != theirs
    sys.exit(differ)


if __name__ == "__main__":
    main()
