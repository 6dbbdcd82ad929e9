"""Makes the training, validation and test text disjoint by content, and measures what remains.

The test text stays whole. Its copies are removed from the validation and training text, and the
copies of the validation text are removed from the training text.
"""

import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pretrax.data.duplicates import count_duplicates
from pretrax.data.entries import cache_entry
from pretrax.data.holdout import Split
from pretrax.data.overlap import Comparison, compare_texts, locate_copies
from pretrax.data.partition import HELD_OUT_PARTS, Partition
from pretrax.data.ranges import Ranges
from pretrax.data.selection import Selection
from pretrax.errors import PretraxError

PART_PAIRS = (("test", "valid"), ("test", "train"), ("valid", "train"))
"""The part that keeps a shared passage, and the part that loses it."""

# A loss is the fraction of a part's letters that is removed.
ACCEPTABLE_LOSS = 1 / 3
"""Above this, other text is held out."""
MAX_LOSS = 0.9
"""Above this, the part cannot be separated from the held-out text."""
REPETITIVE_FRACTION = 0.75
RETRY_TEST_PHASES = (0.38, 0.62, 0.24, 0.76, 0.15)
RETRY_SHARE_FACTOR = 0.25

Text = tuple[Selection, ...]
Compare = Callable[[Text, Text], Comparison]
Statistics = dict[str, list[dict[str, Any]]]
"""By part: an entry for each source of "train", and one for "valid" and for "test"."""


class Attempt(NamedTuple):
    partition: Partition
    losses: dict[str, float]
    """By part, the largest loss to text that is held out of `data.train`."""


def decontaminate(partition: Partition, remove_copies: bool) -> tuple[Partition, Statistics]:
    """Return `partition` without copies if `remove_copies`, and the statistics of its parts."""

    def build(directory: Path) -> None:
        compare = functools.cache(compare_texts)
        result = partition
        pairs = (_select_pair(partition, *parts) for parts in PART_PAIRS)
        if remove_copies and any(compare(*pair).has_copies for pair in pairs):
            result = _search_partitions(partition)
        for index, split in enumerate(result.splits):
            edges: dict[str, Any] = {part: ranges.edges for part, ranges in split.removed.items()}
            np.savez(directory / f"removed-{index}.npz", **edges)
        placements = [{"share": s.share, "test_phase": s.test_phase} for s in result.splits]
        content = {"placements": placements, "statistics": _compute_statistics(result, compare)}
        (directory / "partition.json").write_text(json.dumps(content))

    splits = partition.splits
    same_inputs = [
        _have_same_inputs(*pair) for pair in itertools.product(splits, partition.given.values())
    ]
    key = [[split.key() for split in splits], list(partition.given), same_inputs, remove_copies]
    directory = cache_entry("partitions", key, build)
    content = json.loads((directory / "partition.json").read_bytes())
    results = []
    for index, (split, placement) in enumerate(zip(splits, content["placements"], strict=True)):
        with np.load(directory / f"removed-{index}.npz") as arrays:
            removed = {part: Ranges(edges) for part, edges in arrays.items()}
        results.append(replace(split, removed=removed, **placement))
    return partition.replace_splits(results), content["statistics"]


def remove_all_copies(partition: Partition) -> Attempt:
    """Remove from each part what it shares with a part that takes precedence."""
    losses = {"valid": 0.0, "train": 0.0}
    for query_part, part in PART_PAIRS:
        query, reference = _select_pair(partition, query_part, part)
        is_given = query_part in partition.given
        updated = {}
        for selection, copies in zip(reference, locate_copies(query, reference), strict=True):
            reduced = selection.remove(copies)
            loss = _compute_loss(reduced)
            added_loss = loss - _compute_loss(selection)
            are_both_given = is_given and (part == "train" or part in partition.given)
            if loss > MAX_LOSS and are_both_given and not _is_repetitive(selection.split):
                raise PretraxError(
                    f"{loss:.0%} of {selection.split.source.label} is a copy of text in "
                    f"{query[0].split.source.label}, so they cannot be kept disjoint. "
                    f"Set data.{query_part} to other text, or leave it out."
                )
            if loss > MAX_LOSS:
                losses[part] = 1.0
            elif added_loss:
                updated[selection.split] = reduced.split
                if not is_given:
                    losses[part] = max(losses[part], added_loss)
        partition = partition.replace_splits([updated.get(s, s) for s in partition.splits])
    return Attempt(partition, losses)


def _is_repetitive(split: Split) -> bool:
    """Return whether `split` mostly repeats itself, so that any sample like it is a copy of it."""
    [counts] = count_duplicates([split.survey])
    duplicate_fraction = counts["duplicate_documents"] / split.survey.pieces
    return max(duplicate_fraction, counts["repeated_fraction"]) > REPETITIVE_FRACTION


def _search_partitions(partition: Partition) -> Partition:
    """Remove copies. In a repetitive corpus, look for held-out text that has fewer of them."""
    attempts = [remove_all_copies(partition)]
    for test_phase in RETRY_TEST_PHASES:
        losses = attempts[-1].losses
        if max(losses.values()) <= ACCEPTABLE_LOSS:
            break
        factor = RETRY_SHARE_FACTOR if losses["train"] > ACCEPTABLE_LOSS else 1
        mixture = tuple(
            replace(split, share=split.share * factor, test_phase=test_phase)
            for split in partition.mixture
        )
        partition = replace(partition, mixture=mixture)
        attempts.append(remove_all_copies(partition))
    return min(attempts, key=lambda attempt: max(attempt.losses.values())).partition


def _select_pair(partition: Partition, query_part: str, part: str) -> tuple[Text, Text]:
    """Return the text of `query_part`, and the text of `part` that must be disjoint from it."""
    reference = partition.select(part)
    if given := partition.given.get(query_part):
        reference = tuple(each for each in reference if not _have_same_inputs(given, each.split))
    return partition.select(query_part), reference


def _have_same_inputs(split: Split, other: Split) -> bool:
    """Return whether the user named one source twice, which is taken to be intentional."""
    return split.source.inputs == other.source.inputs


def _compute_loss(*selections: Selection) -> float:
    counts = [selection.count_letters() for selection in selections]
    return sum(count.removed for count in counts) / max(1, sum(count.assigned for count in counts))


def _compute_statistics(partition: Partition, compare: Compare) -> Statistics:
    training = partition.select("train")
    duplicates = count_duplicates([split.survey for split in partition.mixture])
    statistics = {
        "train": [
            counts | {"removed_fraction": _compute_loss(selection)}
            for counts, selection in zip(duplicates, training, strict=True)
        ]
    }
    for part in HELD_OUT_PARTS:
        selections = partition.select(part)
        overlap = compare(selections, training).overlap
        statistics[part] = [{"training_overlap": overlap}]
    validation = partition.select("valid")
    statistics["valid"][0]["removed_fraction"] = _compute_loss(*validation)
    statistics["test"][0]["validation_overlap"] = compare(
        partition.select("test"), validation
    ).overlap
    return statistics
