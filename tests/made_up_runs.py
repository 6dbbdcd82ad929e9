"""Finished, scored run folders with chosen scores, made without training."""

import hashlib
import json

import numpy as np
from support import dotted
from tokenizers import Tokenizer, models

import pretrax
from pretrax.api import checked
from pretrax.evaluation.likelihood import MOST_TOKENS
from pretrax.evaluation.scores import Score
from pretrax.evaluation.yardsticks import STANDARD
from pretrax.objectives import tallies
from pretrax.studies.measures import REVISION, measures_of
from pretrax.studies.scorecards import TFIDF, UNTRAINED
from pretrax.training.run_folder import Resolved, RunFolder

HOSTILE = '=1+1 <img src=x onerror=alert(1)> & $x^2$ \\input{a}_%|[b]"'
STEPS = 100


def made_up_run(path, skill, seed=0, flops=1e12, word="a", text="wiki", **settings):
    """Its accuracy is near `skill`."""
    settings = {"train.seed": seed, "train.flops": 1e12} | dotted(settings)
    folder, rng = RunFolder(path), np.random.default_rng(list(path.name.encode()))
    tokenizer = Tokenizer(models.WordLevel({word: 0, "[UNK]": 1}, "[UNK]")).to_str()
    fingerprint = hashlib.sha256(tokenizer.encode()).hexdigest()
    resolved = Resolved(STEPS, 0, 1, "float32", fingerprint, {"data.train": text})
    folder.write_config(checked(pretrax.get_config("modern", settings)), resolved)
    folder.tokenizer_file.write_text(tokenizer)
    folder.checkpoints.mkdir()
    losses = 4 - skill + 4 / np.arange(1, STEPS + 1) ** 0.5 + rng.normal(0, 0.03, STEPS)
    lines = ({"step": n, "tokens": 2048 * n, "loss": loss} for n, loss in enumerate(losses, 1))
    folder.metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    counts = {"steps": STEPS, "tokens": 2048 * STEPS, "flops": flops, "parameters": 10**6}
    counts |= {"optimizer_flops": flops / 4, "epochs": 0.5, "loss": 4.0}
    result = {"valid_loss": 4.0, "train_seconds": 60.0, "targets": {"tokens": 3e4}, **counts}
    folder.result_file.write_text(json.dumps(result))

    folder.scores.mkdir()
    difficulty = np.linspace(0, 1, 200)
    for measure in measures_of(STANDARD, "test", tokens=MOST_TOKENS):
        for step, level in {
            UNTRAINED: 0.5,
            STEPS: skill + rng.normal(0, 0.003),
            TFIDF: 0.6,
        }.items():
            card = {"step": step, "split": "test", "text": text, "items": 200, "samples": []}
            card["revision"] = REVISION
            score = Score.inapplicable("perplexity", "It has none.")
            if measure.name != "likelihood":
                tally = tallies.mean("accuracy", difficulty + rng.normal(0, 0.05, 200) < level, 0.5)
                score, card["samples"] = Score.of(tally), tally.resampled if step > 0 else []
            file = folder.scores / f"{measure.key}_{step}.json"
            file.write_text(json.dumps(score.plain() | card))
    return path


def made_up_arms(folder, skills, seeds=3):
    """An arm for each name, told apart by its rate."""
    return [
        made_up_run(folder / f"{name}-{seed}", skill, seed, optimizer__lr=0.001 * number)
        for number, (name, skill) in enumerate(skills.items(), 1)
        for seed in range(seeds)
    ]
