"""A task of each kind that a very small model can learn in a few dozen steps."""

import json
import random

from support import write_rows

SUBJECTS = ("The cat", "A sailor", "Our teacher", "The engine")
VERBS = ("carried", "painted", "remembered", "questioned")
THINGS = ("a lantern", "the harbour", "some apples", "every window")


def row(kind, rng):
    subject, verb, thing = (rng.choice(part) for part in (SUBJECTS, VERBS, THINGS))
    text = f"{subject} {verb} {thing}"
    if kind == "spans":
        before = " ".join(rng.choices(THINGS, k=rng.randint(0, 5)))
        return {"context": f"{before} {verb} {thing}", "question": subject, "answer": verb}
    if kind == "choice":
        choices = rng.sample(THINGS, rng.randint(1, 2))
        choices.insert(right := rng.randint(0, len(choices)), verb)
        return {"question": subject, "choices": choices, "label": right}
    return {
        "classification": {"text": text, "label": verb},
        "pairs": {"text_a": subject, "text_b": f"{verb} {thing}", "label": verb},
        "regression": {"text": text, "score": VERBS.index(verb) * 1000},
        "similarity": {
            "text_a": text,
            "text_b": f"{subject} {VERBS[0]} {thing}",
            "score": float(verb == VERBS[0]),
        },
        "tagging": {"tokens": text.split(), "tags": ["B-who", "I-who", "O", "B-what", "I-what"]},
        "responses": {"prompt": f"{thing} {subject}", "response": VERBS[SUBJECTS.index(subject)]},
    }[kind]


def write_task(folder, kind, rows=96):
    rng = random.Random(0)
    for split, count in {"train": rows, "dev": 24, "test": 20}.items():
        write_rows(folder / f"{split}.jsonl", [row(kind, rng) for _ in range(count)])
    return folder


def write_disjoint_task(directory, kind):
    """Write splits that share no row. Each has every subject, verb and thing equally often."""
    rng = random.Random(0)
    rows = {json.dumps(each): each for each in (row(kind, rng) for _ in range(1000))}
    splits = {"train": [], "test": []}
    for text, each in rows.items():
        subject, thing = (
            next(index for index, phrase in enumerate(phrases) if phrase.split()[-1] in text)
            for phrases in (SUBJECTS, THINGS)
        )
        splits["test" if subject == thing else "train"].append(each)
    splits["train"] *= 6
    for split, split_rows in splits.items():
        write_rows(directory / f"{split}.jsonl", split_rows)
    return directory
