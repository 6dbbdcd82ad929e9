"""Which rows of a task have no label. A value such as -1 can be a marker for that, or a label."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pretrax.data.records import listed
from pretrax.data.tasks.cells import Cells, is_blank, normalize_label, parse_number
from pretrax.data.tasks.columns import Kind
from pretrax.data.tasks.items import read_answers, read_choices, read_messages
from pretrax.errors import PretraxError

TARGET_ROLES: dict[Kind, tuple[str, ...]] = {
    "classification": ("label",),
    "regression": ("score",),
    "word_similarity": ("score",),
    "choice": ("label", "answer"),
    "tagging": ("tags",),
    "spans": ("answer",),
    "responses": ("response", "messages"),
}
NUMERIC_MARKERS = ("-1", "-100")
TEXT_MARKERS = ("-", "?", "na", "n/a", "#n/a", "nan", "null")
PANDAS_MARKER = "<NA>"
MIN_CLASS_FRACTION = 0.2
MAX_CLASS_FRACTION = 0.6
"""A value in this fraction of the training rows is as frequent as a class, and not as a marker."""
MIN_CLASS_ROWS = 10
"""A value in this many training rows, and half as many as the rarest class, could be a class."""
MIN_HIDDEN_ROWS = 10
"""A dev or test split of this many rows with one marker value throughout has hidden labels."""

type RowLabels = list[str | None]
"""The label of a row, or its tag for each word. None is an empty cell."""


def select_labelled(
    splits: Mapping[str, Sequence[Cells]],
    kind: Kind,
    markers: Collection[str] | None = None,
    known_labels: Collection[str] = (),
) -> tuple[dict[str, list[Cells]], set[str]]:
    """Return the labelled rows of each split, and the markers that occur in the other rows.

    An empty cell is never a label. Without `markers`, they follow from the `known_labels` of a
    fine-tuned run, or else from the other labels. In the result, a word without a tag has None.
    """
    if kind not in TARGET_ROLES:
        return {split: list(rows) for split, rows in splits.items()}, set()
    if kind == "spans":
        return {split: _select_answered(rows) for split, rows in splits.items()}, set()
    if kind == "responses":
        return {split: list(filter(_has_response, rows)) for split, rows in splits.items()}, set()

    labels = {split: [_read_labels(row, kind) for row in rows] for split, rows in splits.items()}
    counts = {split: _count_labels(rows) for split, rows in labels.items()}
    hidden_splits = []
    if markers is None:
        candidates = _find_candidates(counts, kind, known_labels)
        hidden_splits = [split for split in counts if _has_hidden_labels(split, counts, candidates)]
        if known_labels:
            markers = candidates.difference(known_labels)
        else:
            markers = _infer_markers(splits, counts, kind, candidates, hidden_splits)
    missing = {None, *map(normalize_label, markers)}

    selected: dict[str, list[Cells]] = {split: [] for split in splits}
    for split in selected.keys() - hidden_splits:
        for row, row_labels in zip(splits[split], labels[split], strict=True):
            if missing.issuperset(row_labels):
                continue
            if kind == "tagging":
                tags = [None if tag in missing else tag for tag in row_labels]
                selected[split].append(replace(row, values=row.values | {"tags": tags}))
            else:
                selected[split].append(row)
    return selected, {label for each in counts.values() for label in each if label in missing}


def _has_response(row: Cells) -> bool:
    if row.has("messages"):
        return any(role == "assistant" for role, _ in read_messages(row))
    return row.has("response")


def _select_answered(rows: Sequence[Cells]) -> list[Cells]:
    """Return the rows with answers, and the unanswerable ones: those with an empty list of them.

    If no row has an answer or is flagged as impossible, the split's answers are hidden.
    """
    selected = []
    has_labels = False
    for row in rows:
        answer = row.values.get("answer")
        if row.has("impossible") and row.text("impossible").lower() in ("true", "1"):
            selected.append(replace(row, values=row.values | {"answer": []}))
            has_labels = True
        elif answer == [] or not is_blank(answer):
            texts = [text for text, _ in read_answers(row)]
            has_answer = not all(map(is_blank, texts))
            has_labels |= has_answer
            if has_answer or not texts:
                selected.append(row)
    return selected if has_labels else []


def _read_labels(row: Cells, kind: Kind) -> RowLabels:
    role = next((role for role in TARGET_ROLES[kind] if role in row.values), None)
    if role is None or not row.has(role):
        return [None]
    values = row.items(role, spaced=True) if kind == "tagging" else [row.values[role]]
    return [None if is_blank(value) else row.as_label(value, role) for value in values]


def _count_labels(rows: Sequence[RowLabels]) -> Counter[str]:
    return Counter(label for labels in rows for label in labels if label is not None)


def _find_candidates(
    counts: Mapping[str, Counter[str]], kind: Kind, known_labels: Collection[str]
) -> set[str]:
    """Return the values that can be markers. "None" is a usual class name, except among numbers."""
    labels = set(known_labels).union(*counts.values())
    candidates = {label for label in labels if _can_be_marker(label, kind)}
    none_spellings = {label for label in labels if label.casefold() == "none"}
    if _parse_numbers(labels - candidates - none_spellings):
        candidates |= none_spellings
    return candidates


def _can_be_marker(label: str, kind: Kind) -> bool:
    if label == PANDAS_MARKER:
        return True
    if kind == "tagging":  # "-" and "?" are the part-of-speech tags of punctuation.
        return label in NUMERIC_MARKERS
    return label in NUMERIC_MARKERS or label.casefold() in TEXT_MARKERS


def _has_hidden_labels(
    split: str, counts: Mapping[str, Counter[str]], candidates: set[str]
) -> bool:
    if split == "train" or len(counts[split]) != 1:
        return False
    [(label, count)] = counts[split].items()
    return count >= MIN_HIDDEN_ROWS and label in candidates


def _infer_markers(
    splits: Mapping[str, Sequence[Cells]],
    counts: Mapping[str, Counter[str]],
    kind: Kind,
    candidates: set[str],
    hidden_splits: Sequence[str],
) -> list[str]:
    labels = {label for each in counts.values() for label in each}
    others = labels.difference(candidates)
    training_counts = counts.get("train") or sum(counts.values(), Counter[str]())
    markers = []
    for value in sorted(candidates):
        rows = (row for each in splits.values() for row in each if value in _read_labels(row, kind))
        if kind == "choice":
            is_marker: bool | None = not all(value in read_choices(row) for row in rows)
        else:
            hides_a_split = any(value in counts[split] for split in hidden_splits)
            is_marker = _classify_value(value, others, kind, training_counts, hides_a_split)
        if is_marker is None:
            raise PretraxError(
                f"{next(rows).where} has the label {value!r}, beside {listed(sorted(others))}. "
                f"If it means that there is no label, add --unlabelled={value}. If it is a label "
                "like the others, add --unlabelled=none, or rename it."
            )
        if is_marker:
            markers.append(value)
    return markers


def _classify_value(
    value: str, others: set[str], kind: Kind, training_counts: Counter[str], hides_a_split: bool
) -> bool | None:
    """Return whether `value` is a marker, or None if it could as well be a label.

    `others` are the labels that cannot be markers. `hides_a_split` is whether a whole dev or test
    split has `value`.
    """
    is_score = TARGET_ROLES[kind] == ("score",)
    numbers = _parse_numbers(others)
    fraction = training_counts[value] / training_counts.total()
    if not others or value == PANDAS_MARKER or (is_score and value not in NUMERIC_MARKERS):
        return True
    if value in NUMERIC_MARKERS and numbers and min(numbers) < int(value) / 10:
        return False  # The scale has other negative values.
    if fraction == 0:
        return True

    if value in NUMERIC_MARKERS:
        if len(others) == 1:
            return False  # As in -1 and 1.
        is_symmetric_scale = numbers == {0, -int(value)}
        is_integer_scale = value == "-1" and 0 in numbers and all(map(float.is_integer, numbers))
        is_ambiguous = is_symmetric_scale or (is_score and is_integer_scale)
        if value == "-1" and numbers and not (is_ambiguous or is_score or hides_a_split):
            rarest_count = min(filter(None, map(training_counts.get, others)), default=0)
            min_count = max(MIN_CLASS_ROWS, rarest_count / 2)
            if fraction >= MIN_CLASS_FRACTION or training_counts[value] >= min_count:
                return None
    elif len(others) == 1 or (value == "-" and "+" in others):
        return False
    else:
        is_ambiguous = value != "-" and not numbers
    if not is_ambiguous:
        return True
    if MIN_CLASS_FRACTION <= fraction <= MAX_CLASS_FRACTION:
        return False
    return True if hides_a_split else None


def _parse_numbers(labels: Collection[str]) -> set[float]:
    """Return `labels` as numbers, or no number if any of them is a name."""
    try:
        return {parse_number(label) for label in labels}
    except ValueError:
        return set()
