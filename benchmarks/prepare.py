"""How fast `prepare` is beside the bare tokenizer, and how its time and memory grow.

    python benchmarks/prepare.py --source 'corpus/*.jsonl.gz' --megabytes 70 700

The source is repeated up to each size, as JSONL or as one text file with no line break. Each case
runs in a fresh process with an empty cache, and is given a tokenizer that is already trained.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil

from pretrax.data.corpus import prepare
from pretrax.data.settings import DataSettings
from pretrax.data.sources import Source
from pretrax.data.tokenizer import load_tokenizer

PREPARE = """
import sys, time
from pretrax.data.corpus import DataSettings, prepare
start = time.perf_counter()
prepare(DataSettings(train=sys.argv[1], tokenizer=sys.argv[2]))
print(time.perf_counter() - start)
"""
BARE_MEGABYTES = 70


def documents_of(settings: DataSettings) -> list[str]:
    documents: list[list[str]] = []
    for piece in Source.find(settings.mixture()[0][0], "train", settings).pieces(Counter()):
        if piece.first:
            documents.append([])
        documents[-1].append(piece.text)
    return ["".join(pieces) for pieces in documents]


def repeated(documents: list[str], megabytes: int, copies: bool) -> Iterator[str]:
    """Yield numbered documents. Without `copies`, each repetition has another word order."""
    size = 0
    for number, document in enumerate(itertools.cycle(documents)):
        if size >= megabytes * 10**6:
            return
        size += len(document.encode())
        stride = 1 + number // len(documents)
        if stride > 1 and not copies:
            words = document.split(" ")
            document = " ".join(" ".join(words[first::stride]) for first in range(stride))
        yield f"{number} {document}"


def write_corpus(documents: Iterator[str], layout: str, folder: Path) -> Path:
    path = folder / ("corpus.jsonl" if layout == "jsonl" else "corpus.txt")
    with path.open("w", encoding="utf-8") as file:
        for text in documents:
            if layout == "jsonl":
                file.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
            else:
                file.write(" ".join(text.split()) + " ")
    return path


def bare_speeds(documents: list[str], tokenizer_file: Path) -> dict[str, float]:
    """Megabytes a second from strings in memory to ids, on all cores."""
    tokenizer, speeds = load_tokenizer(tokenizer_file), {}
    for method in ("encode_batch", "encode_batch_fast"):
        start = time.perf_counter()
        for first in range(0, len(documents), 256):
            for encoding in getattr(tokenizer, method)(documents[first : first + 256]):
                _ = encoding.ids
        seconds = time.perf_counter() - start
        speeds[method] = sum(len(text.encode()) for text in documents) / 1e6 / seconds
    return speeds


def measure(corpus: Path, tokenizer_file: Path) -> tuple[float, float]:
    """Seconds, and the peak of the megabytes held by the process and its workers together."""
    environment = os.environ | {"PRETRAX_CACHE": str(corpus.parent / "cache")}
    command = [sys.executable, "-c", PREPARE, corpus, tokenizer_file]
    process = psutil.Popen(command, env=environment, stdout=subprocess.PIPE)
    peak = 0
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.2)
    return float(process.stdout.read()), peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", help="text to repeat (default: the built-in corpus)")
    parser.add_argument("--tokenizer", default="bpe")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[70, 700])
    layouts = ["jsonl", "one-line"]
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=layouts)
    parser.add_argument(
        "--copies", action="store_true", help="repeat the text verbatim, so that copies are removed"
    )
    args = parser.parse_args()

    settings = DataSettings(train=args.source, tokenizer=args.tokenizer)
    documents = documents_of(settings)
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer_file = Path(scratch, "tokenizer.json")
        prepare(settings).tokenizer.save(str(tokenizer_file))
        sample = repeated(documents, min(BARE_MEGABYTES, *args.megabytes), args.copies)
        bare = bare_speeds(list(sample), tokenizer_file)
        print("bare tokenizer:", ", ".join(f"{k} {v:.2f} MB/s" for k, v in bare.items()))
        for layout, megabytes in itertools.product(args.layouts, args.megabytes):
            with tempfile.TemporaryDirectory() as folder:
                corpus = write_corpus(
                    repeated(documents, megabytes, args.copies), layout, Path(folder)
                )
                seconds, peak = measure(corpus, tokenizer_file)
            speed = megabytes / seconds
            shares = ", ".join(f"{speed / v:.0%} of {k}" for k, v in bare.items())
            print(
                f"{layout}, {megabytes} MB: {seconds:.1f} s, {speed:.2f} MB/s ({shares}), "
                f"peak {peak:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
