"""What a task's labels mean, which no row can say by itself."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pretrax.data.records import listed
from pretrax.data.tasks.items import Item
from pretrax.errors import PretraxError

MOST_LABELS = 10_000


def labels_of(items: Iterable[Item]) -> Iterator[tuple[str, str]]:
    for item in items:
        for label in [item.target] if isinstance(item.target, str) else item.target:
            if label is not None:
                yield label, item.where


def label_set(train: Sequence[Item], *others: Sequence[Item]) -> tuple[str, ...]:
    """The classes or tags of the training rows, in order. The other rows may have no more."""
    first: dict[str, str] = {}
    for label, where in labels_of(train):
        first.setdefault(label, where)
    folded: dict[str, str] = {}
    for label, where in first.items():
        if (other := folded.setdefault(label.casefold(), label)) != label:
            raise PretraxError(
                f"{where} has the label {label!r}, and {first[other]} has {other!r}. "
                "Spell them alike, or rename one if they are two labels."
            )
        if re.fullmatch(r"-?\d*[.,]\d+", label):
            raise PretraxError(
                f"{where} has the label {label}. For a regression, name its column with "
                "--column score=NAME. For classes, give them names or whole numbers."
            )
    if not 2 <= len(first) <= MOST_LABELS:
        raise PretraxError(
            f"The training rows have {len(first):,} different labels ({listed(first)}). "
            f"A task needs 2 to {MOST_LABELS:,}. Check which column holds them."
        )
    for label, where in labels_of(item for items in others for item in items):
        if label not in first:
            raise PretraxError(
                f"{where} has the label {label!r}, which no training row has. "
                f"They have {listed(sorted(first))}. If it means no label, give it as --unlabelled."
            )
    numbers = all(label.isdecimal() for label in first)
    return tuple(sorted(first, key=int) if numbers else sorted(first))


def right_choices(items: Sequence[Item]) -> list[int]:
    """From 0. A task may give each as its text, a letter, or a number from 0 or from 1."""

    def read(item: Item, way: str) -> int | None:
        choices = item.texts[1:]
        names = {
            "its text": list(choices),
            "a letter": [chr(ord("a") + i) for i in range(len(choices))],
            "a number from 0": [str(i) for i in range(len(choices))],
            "a number from 1": [str(i + 1) for i in range(len(choices))],
        }[way]
        label = item.target if way == "its text" else item.target.lower().removesuffix(".0")
        return names.index(label) if label in names else None

    ways = ("its text", "a letter", "a number from 0", "a number from 1")
    readings = {way: [read(item, way) for item in items] for way in ways}
    whole = {way: found for way, found in readings.items() if None not in found}
    if not whole:
        way = min(ways, key=lambda way: readings[way].count(None))
        item = items[readings[way].index(None)]
        raise PretraxError(
            f"{item.where} has the label {item.target!r}, which is none of its choices. "
            f"Give the right one as {way} in every row."
        )
    if len(set(map(tuple, whole.values()))) > 1:
        raise PretraxError(
            f"From {items[0].where} on, a choice could be given as {' or as '.join(whole)}. "
            "Give each as a letter (A, B, ...)."
        )
    return next(iter(whole.values()))  # type: ignore[arg-type]
