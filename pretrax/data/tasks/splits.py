"""A task's items by split, with rows held out where its files give none."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Self

from pretrax.data.records import listed
from pretrax.data.tasks.cells import Cells
from pretrax.data.tasks.columns import Columns, Kind
from pretrax.data.tasks.files import items_of, read_cells, read_records
from pretrax.data.tasks.items import Item
from pretrax.data.tasks.labels import labels_of, right_choices
from pretrax.data.tasks.options import DEFAULT_OPTIONS, TaskOptions, TunedTask
from pretrax.data.tasks.row_hashes import ScoredRows, SeenRows, normalize_text
from pretrax.data.tasks.unlabelled import TARGET_ROLES, select_labelled
from pretrax.errors import PretraxError


@dataclass(frozen=True)
class TaskData:
    kind: Kind
    splits: dict[str, list[Item]]
    """The labelled rows. A split that has none is not here."""
    notes: tuple[str, ...]
    """How it was read, for the user to check."""
    unlabelled_counts: dict[str, int] = field(default_factory=dict)
    """For each of `splits`, how many rows were left out because they have no label."""
    unlabelled_splits: tuple[str, ...] = ()
    """The splits whose files have no label at all."""

    @classmethod
    def read(
        cls,
        files: Mapping[str, Path],
        columns: Columns,
        encoding: str,
        options: TaskOptions = DEFAULT_OPTIONS,
        tuned: TunedTask | None = None,
    ) -> Self:
        """Read `files`, by split. `tuned` describes the task of the run that will be scored."""
        if len({file.resolve() for file in files.values()}) < len(files):
            raise PretraxError("Two of the train, dev and test files are one. Give each its own.")
        records = {
            split: read_records(file, columns, encoding, options, allow_word_lists=True)
            for split, file in files.items()
        }
        first = records.get("train", next(iter(records.values())))[0]
        kind = columns.kind(first)
        notes = [columns.describe(first, kind)]
        rows = {split: read_cells(each, columns) for split, each in records.items()}
        if "dev" in rows and (roles := TARGET_ROLES.get(kind)):
            _require_target_column(rows["dev"], roles)
        if tuned and tuned.kind == kind and options.unlabelled is None:
            labelled, markers = select_labelled(rows, kind, tuned.markers, tuned.labels)
        else:
            labelled, markers = select_labelled(rows, kind, options.get_markers())

        unlabelled_counts = {}
        unlabelled_splits = []
        for split, file in files.items():
            if labelled[split]:
                unlabelled_counts[split] = len(rows[split]) - len(labelled[split])
            elif split == "train" or not any(labelled.values()):
                raise PretraxError(
                    f"{file} has no labels{_describe_markers(markers)}, so it can be neither "
                    "learned from nor scored. Use pretrax predict on it."
                )
            else:
                unlabelled_splits.append(split)
                notes.append(f"{file} has no labels, so it is not scored.")
        counts = [f"{n:,} in {files[split].name}" for split, n in unlabelled_counts.items() if n]
        if counts:
            notes.append(
                f"Rows without a label{_describe_markers(markers)} are left out: "
                f"{', '.join(counts)}."
            )
        splits = {split: items_of(each, kind, True) for split, each in labelled.items() if each}
        splits = _resolve_targets(splits, kind)
        return cls(kind, splits, tuple(notes), unlabelled_counts, tuple(unlabelled_splits))

    def with_dev(self, share: float, group_by_content: bool = True) -> Self:
        """If there are no dev rows, this share of the training rows becomes them."""
        if "train" not in self.splits:
            raise PretraxError("This task has no train file to learn from. Add one to its folder.")
        if "dev" in self.splits:
            return self
        text_index = -1 if self.kind == "spans" else 0
        train, dev = hold_out(self.splits["train"], share, text_index, group_by_content)
        if self.kind in ("classification", "tagging"):  # a rare label is needed in training
            known = {label for label, _ in labels_of(train)}
            rare = [any(label not in known for label, _ in labels_of([item])) for item in dev]
            if group_by_content:
                rare_groups = {_get_group(item, text_index) for item in compress(dev, rare)}
                rare = [_get_group(item, text_index) in rare_groups for item in dev]
            train += compress(dev, rare)
            dev = [item for item, is_rare in zip(dev, rare, strict=True) if not is_rare]
        if not dev:
            raise PretraxError(f"From {train[0].where} on, too few rows share a label. Add more.")
        note = f"There is no labelled dev file, so {len(dev):,} training rows are held out."
        splits = self.splits | {"train": train, "dev": dev}
        return replace(self, splits=splits, notes=(*self.notes, note))

    def select_scored(self, split: str, seen: SeenRows, name: str | None = None) -> ScoredRows:
        """Return the rows of `split` that are not among `seen`, to be reported as `name`."""
        scored = seen.select_unseen(self.splits[split], self.kind, name or split)
        if count := self.unlabelled_counts.get(split):
            scored.details["unlabelled_rows"] = count
        return scored


def _require_target_column(rows: Sequence[Cells], roles: Sequence[str]) -> None:
    if not any(role in row.values for row in rows for role in roles):
        rows[0].required(roles[0])


def _describe_markers(markers: Collection[str]) -> str:
    if not markers:
        return ""
    return f" ({listed(sorted(markers))} means none, unless you give --unlabelled=none)"


def _resolve_targets(splits: dict[str, list[Item]], kind: Kind) -> dict[str, list[Item]]:
    """Return `splits` after the checks and conversions that need every row of the task."""
    items = [item for each in splits.values() for item in each]
    if kind in ("classification", "regression"):
        require_texts(items, len(items[0].texts))
    if kind != "choice":
        return splits
    indices = iter(right_choices(items))
    return {
        split: [item._replace(target=next(indices)) for item in each]
        for split, each in splits.items()
    }


def require_texts(items: Sequence[Item], count: int) -> None:
    for item in items:
        if len(item.texts) != count:
            raise PretraxError(
                f"{item.where} has {len(item.texts)} text columns, and this task has {count}. "
                "Name them with --column text=NAME and --column text_b=NAME."
            )


def hold_out(
    items: Sequence[Item], share: float, text_index: int = 0, group_by_content: bool = True
) -> tuple[list[Item], list[Item]]:
    """Return the remaining rows, and about `share` of `items`.

    Rows stay together if they have the same passage, or else the same text at `text_index`.
    Without `group_by_content`, passages, whitespace and Unicode form are not compared: that is the
    split of a run of format 1.
    """
    keys = [
        zlib.crc32(_get_text(item, text_index).casefold().encode(errors="replace"))
        for item in items
    ]
    if group_by_content:
        groups = [_get_group(item, text_index) for item in items]
        if len(set(groups)) < 2:  # One context for every row is an instruction, not a passage.
            groups = [normalize_text(_get_text(item, text_index)) for item in items]
        group_keys: dict[str, int] = {}
        for group, key in zip(groups, keys, strict=True):
            group_keys[group] = min(key, group_keys.get(group, key))
        keys = [group_keys[group] for group in groups]
    distinct = sorted(set(keys))
    if len(distinct) < 2:
        raise PretraxError(f"From {items[0].where} on, there are too few rows to hold any out.")
    held = set(distinct[: max(1, round(share * len(distinct)))])
    parts: tuple[list[Item], list[Item]] = [], []
    for item, key in zip(items, keys, strict=True):
        parts[key in held].append(item)
    return parts


def _get_text(item: Item, text_index: int) -> str:
    has_tags = isinstance(item.target, tuple) and any(isinstance(tag, str) for tag in item.target)
    return " ".join(item.texts) if has_tags else item.texts[text_index]


def _get_group(item: Item, text_index: int) -> str:
    return normalize_text(item.passage or _get_text(item, text_index))
