"""Times every command and Python call, on a small input and on one ten times larger.

    python benchmarks/commands.py --text corpus.jsonl.gz --task reviews.tsv --pairs en_de.tsv

The text needs 500 documents, the task 8,000 rows of `text` and `label`, and the pairs 2,000 rows.
A command runs in a new process, with its text and its compiled code in no cache. The call that it
stands for then runs in this one, which has imported Pretrax, with an empty cache of its own.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import jax
import numpy as np
from xopen import xopen

import pretrax
from pretrax.terminal import console

SCALES = (1, 10)
Case = tuple[str, str, str | None, Callable[[], object] | None]
"""A name, its small input, the command and the call."""


def write_inputs(args: argparse.Namespace) -> None:
    with xopen(args.text) as file:
        documents = [json.loads(line)["text"][:5000] for line in file]
    for n in SCALES:
        for name, count in {"corpus": 50 * n, "valid": 10 * n}.items():
            lines = (json.dumps({"text": text}) + "\n" for text in documents[:count])
            Path(f"{name}{n}.jsonl").write_text("".join(lines))
        for name, source, count in [("task", args.task, 800), ("pairs", args.pairs, 200)]:
            with xopen(source) as file:
                Path(f"{name}{n}.tsv").write_text("".join(islice(file, 1 + count * n)))


def make_runs() -> None:
    text = {"data.train": "corpus10.jsonl", "data.valid": "valid1.jsonl"}
    for name, preset, settings in [
        ("causal1", "modern", text | {"train.steps": 30}),
        ("causal10", "modern", text | {"train.steps": 1, "model.width": 512, "model.layers": 6}),
        ("masked", "modern", text | {"train.steps": 30, "objective.name": "mlm"}),
        ("translator", "transformer", {"data.train": "pairs10.tsv", "train.steps": 100}),
    ]:
        pretrax.train(pretrax.get_config(preset, settings), name)
    pretrax.finetune("masked", "task1.tsv", "tuned", epochs=1)
    for n in SCALES:
        pretrax.export(f"causal{n}", f"exported{n}")


def flags(settings: dict[str, object]) -> str:
    return " ".join(f"--config.{key}={value}" for key, value in settings.items())


def cases(n: int) -> Iterator[Case]:
    p, get = pretrax, pretrax.get_config
    task, valid, pairs = f"task{n}.tsv", f"valid{n}.jsonl", f"pairs{n}.tsv"
    texts = [line.split("\t")[0] for line in Path(task).read_text().splitlines()[1:]]
    text = {"data.train": f"corpus{n}.jsonl"}
    run, deep = text | {"train.steps": 10 * n}, {"model.layers": 4 * n}
    one = run | {"objective.name": "clm", "sweep.rates": 1, "sweep.seeds": 1}
    budget = {"sweep.seeds": 3 * n, "train.flops": 1e13 * n}
    prompts, words = [t[:30] for t in texts[: 2 * n]], [t.split()[0] for t in texts[: 10 * n]]
    masks = "the [MASK] " * 5 * n

    yield "prepare", "0.25 MB", f"prepare {flags(text)}", None
    yield "show", "1 row", f"show {flags(text)} --rows {n}", None
    yield "plan", "4 layers", f"plan {flags(deep)}", lambda: p.plan(get("modern", deep))
    yield (
        "train",
        "0.25 MB, 10 steps",
        f"train {flags(run)} --workdir OUT",
        lambda: p.train(get("modern", run), "OUT"),
    )
    yield (
        "sweep --dry-run",
        "30 runs",
        f"sweep --dry-run {flags(budget)}",
        lambda: p.plan_sweep("objectives", budget),
    )
    yield (
        "sweep",
        "one run, as for `train`",
        f"sweep {flags(one)} --workdir OUT",
        lambda: p.sweep("objectives", "OUT", one),
    )
    yield (
        "compare",
        "2 runs, 50 kB",
        f"compare causal1 masked --text {valid} --out OUT.html",
        lambda: p.compare(["causal1", "masked"], text=valid, out="OUT.html"),
    )
    yield (
        "evaluate, causal",
        "50 kB",
        f"evaluate causal1 --text {valid}",
        lambda: p.evaluate("causal1", text=valid),
    )
    yield (
        "evaluate, masked",
        "50 kB",
        f"evaluate masked --text {valid}",
        lambda: p.evaluate("masked", text=valid),
    )
    yield (
        "evaluate, a probe",
        "800 rows",
        f"evaluate masked {task}",
        lambda: p.evaluate("masked", task),
    )
    yield (
        "finetune",
        "800 rows",
        f"finetune masked {task} --epochs 1 --workdir OUT",
        lambda: p.finetune("masked", task, "OUT", epochs=1),
    )
    yield "predict", "800 rows", f"predict tuned {task}", lambda: p.predict("tuned", task)
    yield "embed", "800 rows", f"embed masked {task} OUT.npy", lambda: p.load("masked").embed(texts)
    yield (
        "generate",
        "2 prompts",
        shlex.join(["generate", "causal1", *(f"--prompt={t}" for t in prompts)]),
        lambda: p.load("causal1").generate(prompts),
    )
    yield (
        "translate",
        "200 lines",
        f"translate translator {pairs}",
        lambda: p.translate("translator", pairs),
    )
    yield (
        "fill-mask",
        "5 masks",
        f"fill-mask masked '{masks}'",
        lambda: p.load("masked").fill_mask(masks),
    )
    yield (
        "neighbours",
        "10 words",
        shlex.join(["neighbours", "masked", "--", *words]),
        lambda: p.load("masked").neighbours(words),
    )
    yield "export", "2M weights", f"export causal{n} OUT", lambda: p.export(f"causal{n}", "OUT")
    yield (
        "import",
        "2M weights",
        f"import exported{n} OUT",
        lambda: p.import_model(f"exported{n}", "OUT"),
    )
    yield "load", "2M weights", None, lambda: p.load(f"causal{n}")
    yield "score", "800 rows", None, lambda: p.load("causal1").score(texts)
    yield (
        "logits",
        "8 rows",
        None,
        lambda: np.asarray(p.load("causal1").logits(np.ones((8 * n, 128), int))),
    )
    yield "texts", "800 rows", None, lambda: p.texts(texts)


def timed(work: Callable[[], object] | None) -> str:
    if work is None:
        return ""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PRETRAX_CACHE"] = cache
        jax.clear_caches()
        started = time.perf_counter()
        work()
        seconds = time.perf_counter() - started
    for left in [*Path().glob("OUT*"), *Path().glob("*/scores")]:
        shutil.rmtree(left) if left.is_dir() else left.unlink()
    return f"{seconds:.1f}"


def command(line: str) -> None:
    words = [sys.executable, "-m", "pretrax", *shlex.split(line)]
    if (done := subprocess.run(words, capture_output=True, text=True)).returncode:
        raise SystemExit(done.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the rows to time (default: all)")
    for name in ("text", "task", "pairs"):
        parser.add_argument(f"--{name}", required=True, type=lambda name: Path(name).resolve())
    parser.add_argument("--keep", help="a folder in which the inputs and runs stay for next time")
    args, console.quiet = parser.parse_args(), True
    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(args.keep or scratch, "timed-commands")).mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        if not Path("exported10").exists():
            write_inputs(args)
            make_runs()
        print("| | Small input | Command | 10x | Python | 10x |\n|---|---|--:|--:|--:|--:|")
        for sizes in zip(*map(cases, SCALES), strict=True):
            name, small = sizes[0][:2]
            if args.names and name not in args.names:
                continue
            commands = [timed(line and partial(command, line)) for _, _, line, _ in sizes]
            calls = [timed(call) for *_, call in sizes]
            print(f"| {name} | {small} | {' | '.join(commands + calls)} |", flush=True)


if __name__ == "__main__":
    main()
