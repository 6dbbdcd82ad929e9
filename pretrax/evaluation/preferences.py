"""Tasks that a model answers by scoring text: minimal pairs, and multiple choice by prompting."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from pretrax.data.tasks.items import Item
from pretrax.data.tasks.row_hashes import normalize_text
from pretrax.errors import PretraxError
from pretrax.evaluation.scores import Score
from pretrax.evaluation.scoring import CANNOT_SCORE, Scorer
from pretrax.objectives import tallies

SLOT = "{question}"


def minimal_pairs(scorer: Scorer, items: Sequence[Item]) -> list[Score]:
    if scorer.kind is None:
        return [Score.inapplicable("accuracy", CANNOT_SCORE)]
    texts = scorer.frame.ids([text for item in items for text in item.texts])
    tally = tallies.preferences("accuracy", scorer.totals(texts).reshape(-1, 2), [0] * len(items))
    groups = defaultdict(list)
    for item, (credit, _) in zip(items, tally.items, strict=True):
        groups[item.target].append(credit)
    by_group = {name: float(np.mean(credits)) for name, credits in groups.items() if name}
    return [Score.of(tally, scoring=scorer.kind, groups=by_group)]


def prompts_for(
    items: Sequence[Item], solved: Sequence[Item], shots: int, template: str
) -> list[str]:
    """Each question after `shots` other ones with their answers, drawn anew for each."""
    if SLOT not in template or shots < 0:
        raise PretraxError(f"Give 0 or more shots, and a template that has {SLOT} in it.")
    copies, prompts = Counter(normalize_text(each.texts[0]) for each in solved), []
    for index, item in enumerate(items):
        question = normalize_text(item.texts[0])
        own = copies[question]
        if len(solved) - own < shots:
            raise PretraxError(f"There are {len(solved) - own} other questions. Give fewer shots.")
        drawn = random.Random(index).sample(solved, shots and shots + own)
        shown = [each for each in drawn if normalize_text(each.texts[0]) != question][:shots]
        asked = [template.replace(SLOT, each.texts[0]).rstrip(" ") for each in (*shown, item)]
        answered = [f"{a} {s.texts[1 + s.target]}" for a, s in zip(asked, shown, strict=False)]
        prompts.append("\n\n".join([*answered, asked[-1]]))
    return prompts


def prompted_choice(
    scorer: Scorer, items: Sequence[Item], solved: Sequence[Item], shots: int, template: str
) -> list[Score]:
    """By each choice's score after the prompt, and by that score over its length in bytes."""
    if scorer.kind is None:
        return [Score.inapplicable("accuracy", CANNOT_SCORE)]
    choices: list[str] = []
    texts: list[list[int]] = []
    starts: list[int] = []
    for prompt, item in zip(prompts_for(items, solved, shots, template), items, strict=True):
        continuations = [f" {choice}" for choice in item.texts[1:]]
        sequences, start = scorer.frame.encode_continuations(prompt, continuations)
        choices += continuations
        texts += sequences
        starts += [start] * len(sequences)
    totals = scorer.totals(texts, starts)
    per_byte = totals / [len(choice.encode()) for choice in choices]
    edges = np.cumsum([len(item.texts) - 1 for item in items])[:-1]
    truncated = sum(part.max() > scorer.room for part in np.split(list(map(len, texts)), edges))
    details = {"scoring": scorer.kind, "shots": shots, "truncated": int(truncated)}
    right = [item.target for item in items]
    return [
        Score.of(tallies.preferences(metric, np.split(scores, edges), right), **details)
        for metric, scores in {"accuracy": totals, "accuracy_per_byte": per_byte}.items()
    ]
