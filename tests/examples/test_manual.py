"""Runs the manual's examples in one folder, in the order in which the README lists its pages.

Runs are cut to a few steps of one layer. Of a sweep, every arm is checked and the first is run.
"""

import gzip
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import random_run, write_stories
from toy_tasks import SUBJECTS, THINGS, VERBS, write_task

import pretrax
from pretrax.cli.main import main, split_overrides
from pretrax.cli.parser import build_parser
from pretrax.configs.loading import config_from
from pretrax.evaluation import label_free, yardsticks
from pretrax.evaluation.likelihood import likelihood
from pretrax.studies.design import Design

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *(ROOT / p for p in re.findall(r"^\| \[.*?\]\((.*?)\)", README.read_text(), re.M))]
SHORT = {"train.steps": 2, "train.batch_size": 4, "train.valid_tokens": 512, "mesh.data": 1}
ONE_RUN = {"sweep.seeds": 1, "sweep.rates": 1, "sweep.points": 1, "sweep.tokens": 512}
HUB = {
    "openai-community/gpt2": "gpt2",
    "google-bert/bert-base-uncased": "bert",
    "google-t5/t5-small": "t5",
}
"""Small exports lie in folders of these names, and stand in for the hub's."""
ELSEWHERE = re.compile("--slurm|--coordinator|--compile|^srun")
"""These need other machines or an extra, so their arguments and settings are only checked."""


def write_table(name, header, rows, separator="\t"):
    lines = [header.split(), *rows]
    Path(name).write_text("".join(separator.join(map(str, line)) + "\n" for line in lines))


def write_the_readers_files():
    Path("corpus").mkdir()
    write_stories(Path("corpus/valid.jsonl"), 12, seed=1)
    stories = Path(write_stories(Path("stories.jsonl"), 400, seed=0)).read_text()
    with gzip.open("corpus/train.jsonl.gz", "wt") as file:
        file.write(stories.replace("lantern", "winter", 50))
    Path("extracted/AA").mkdir(parents=True)
    Path("extracted/AA/wiki_00").write_text(stories)
    Path("tasks").mkdir()
    kinds = {"reviews": "classification", "mr": "classification", "ewt_pos": "tagging"}
    for name, kind in (kinds | {"snli_cad": "pairs", "stsb": "similarity"}).items():
        write_task(Path("tasks", name), kind)
    texts = [f"{s} {v} {t}." for s in SUBJECTS for v in VERBS for t in THINGS]
    for name in ("texts.txt", "news.txt"):
        Path(name).write_text("\n".join(texts[:4]))
    write_table("new.csv", "text", [[text] for text in texts])
    pairs = [(text, " ".join(text.split()[::-1])) for text in texts]
    write_table("en_de.tsv", "en de", pairs)
    write_table("test.tsv", "en de", pairs[:4])
    write_table("pairs.csv", "source target", pairs, ",")
    write_table("blimp.tsv", "good bad", pairs)
    write_table("wordsim353.tsv", "word1 word2 score", [("cat", v, len(v)) for v in VERBS])
    write_table("analogies.tsv", "a b c d", [VERBS, VERBS[::-1]])
    shutil.copytree(ROOT / "examples", "examples")


@pytest.fixture(scope="module")
def done(tmp_path_factory, corpus):
    """The commands that have been run. Some pages repeat one."""
    train, sweep, design = pretrax.train, pretrax.sweep, Design.of

    def short_train(config, workdir, **options):
        fresh = not config.train.init_from or "causal" in config.train.init_from
        changes = SHORT | ({"model.layers": 1} if fresh else {})
        changes |= {"train.steps": 16} if config.objective.name == "mixture" else {}
        # At their default rate, word vectors diverge on the stories' few dozen words.
        changes |= {"optimizer.lr": 0.02} if config.optimizer.name == "adagrad" else {}
        return train(config_from(config, changes), workdir, **options)

    def short_sweep(config, workdir, overrides, **options):
        budgetless = {key: value for key, value in overrides.items() if key != "train.flops"}
        return sweep(config, workdir, budgetless | SHORT | ONE_RUN | {"model.layers": 1}, **options)

    def short_likelihood(scorer, store, most_tokens, by_memory):
        return likelihood(scorer, store, min(most_tokens, 2048), by_memory)

    def first_arm(*arguments):
        whole = design(*arguments)
        return replace(whole, arms=whole.arms[:1])

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reader"))
        write_the_readers_files()
        for name, preset in HUB.items():
            settings = corpus | {"data.vocab_size": 500, "data.length": 64}
            pretrax.export(random_run(tmp_path_factory.mktemp(preset), settings, preset), name)
        patch.setattr(pretrax, "train", short_train)
        patch.setattr(pretrax, "sweep", short_sweep)
        patch.setattr(Design, "of", first_arm)
        patch.setattr(label_free, "MOST_SENTENCES", 20)
        patch.setattr(yardsticks, "likelihood", short_likelihood)
        yield set()


def expand(word):
    return (
        sorted(map(str, Path().glob(word))) if word.startswith("runs/") and "*" in word else [word]
    )


def run_shell(code, done):
    for line in code.replace("\\\n", " ").splitlines():
        words = [each for word in shlex.split(line, comments=True) for each in expand(word)]
        if "pretrax" not in words or (words := tuple(words[words.index("pretrax") + 1 :])) in done:
            continue
        done.add(words)
        if ELSEWHERE.search(line):
            rest, overrides = split_overrides(words)
            args = build_parser().parse_args(rest)
            (Design.of if args.command == "sweep" else pretrax.get_config)(args.config, overrides)
        else:
            assert main(words) == 0, line


def run_python(code):
    names = {"pretrax": pretrax}
    exec(code, names)
    if "get_config" in names:
        Design.of(names["get_config"](), {})
    if "config" in names:
        pretrax.plan(config_from(names["config"], {"mesh.data": 1}))


def test_the_readme_lists_every_page():
    assert set(PAGES) == {README, *ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, done):
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M):
        assert language in ("sh", "python", "text"), code
        if language == "sh":
            run_shell(code, done)
        elif language == "python":
            run_python(code)
