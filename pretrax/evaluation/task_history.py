"""The task rows that a run has seen: from its record, or from the files of a format-1 run."""

import hashlib
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from pretrax.data.examples import Example
from pretrax.data.framing import Frame
from pretrax.data.tasks.columns import Columns, Kind
from pretrax.data.tasks.items import Item
from pretrax.data.tasks.options import NO_MARKER, TaskOptions
from pretrax.data.tasks.row_hashes import ScoredRows, SeenRows
from pretrax.data.tasks.splits import TaskData
from pretrax.errors import PretraxError
from pretrax.files import local_path
from pretrax.objectives.tasks import TASKS, TaskObjective
from pretrax.objectives.tasks.base import Encoding
from pretrax.training.run_folder import RunFolder
from pretrax.training.stored import StoredRun
from pretrax.training.task_record import TaskRecord
from pretrax.training.training_text import TrainingText

DEV_SHARE = 0.1
SPLIT_SETTINGS = {"train": "data.train", "dev": "data.valid", "test": "data.test"}


def find_seen_rows(folder: RunFolder) -> SeenRows:
    """Return the rows that the run in `folder` and its `train.init_from` ancestors have seen."""
    seen = SeenRows()
    visited: set[Path] = set()
    while folder.path not in visited and folder.config_file.exists():
        visited.add(folder.path)
        if record := TaskRecord.read(folder.path):
            return seen.merge(record.seen)
        try:
            groups = folder.read()[0]
        except PretraxError:  # An ancestor's path now holds something else.
            break
        if groups["objective"]["name"] in TASKS:
            seen = seen.merge(_derive_seen_rows(folder))
        if not groups["train"].get("init_from"):
            break
        folder = RunFolder(groups["train"]["init_from"])
    return seen


def measure_overlap(scored: ScoredRows, kind: Kind, folder: RunFolder) -> dict[str, Any]:
    """Return the details of `scored`, counting the rows in the run's pretraining text as overlap.

    Such rows stay in the score: their labels were not trained on, and runs must share test rows.
    """
    if kind in ("word_similarity", "analogies") or scored.split == "train":
        return scored.details
    training_text = TrainingText(folder, includes_tasks=False)
    texts = [_list_own_texts(item, kind) for item in scored.items]
    is_found = training_text.find_texts(chain.from_iterable(texts))
    overlap = float(is_found.reshape(len(texts), -1).all(axis=1).mean())
    # A query without text gives only the reason why some training text cannot be checked.
    details = training_text.measure_overlap([]) | scored.details
    if "training_overlap_unknown" in details:
        return details | {"training_overlap": overlap or None}
    return details | {"training_overlap": overlap}


def _list_own_texts(item: Item, kind: Kind) -> Sequence[str]:
    """Return the texts that identify a row. A context may be from any corpus, so it does not."""
    if kind == "tagging":
        return [" ".join(item.texts)]
    if kind == "responses":
        return [item.target]
    if kind in ("classification", "regression"):
        return item.texts
    return item.texts[:1]


def fingerprint_encodings(encodings: Sequence[Encoding]) -> str:
    joined = Example.joined([example for each in encodings for example in each.examples])
    return hashlib.sha256(b"".join(field.tobytes() for field in joined)).hexdigest()


def _derive_seen_rows(folder: RunFolder) -> SeenRows:
    """Return the rows of a run without a record, if its task files still have its fingerprints."""
    try:
        run = StoredRun(folder.path)
        data = _read_format_1_task(run)
    except PretraxError:
        return SeenRows(complete=False)
    objective = run.objective
    assert isinstance(objective, TaskObjective)
    expected = folder.read()[1].text
    if data.kind != run.config.objective_name:
        return SeenRows(complete=False)
    for split in ("train", "dev"):
        try:
            encodings = objective.encode_items(data.splits[split], Frame(run.tokenizer))
        except KeyError, PretraxError:  # The file has gained a label or a column.
            return SeenRows(complete=False)
        if fingerprint_encodings(encodings) != expected.get(SPLIT_SETTINGS[split]):
            return SeenRows(complete=False)
    return SeenRows.from_items(data.kind, data.splits["train"], data.splits["dev"])


def _read_format_1_task(run: StoredRun) -> TaskData:
    settings = run.config.data
    assert isinstance(run.objective, TaskObjective)
    if not settings.train:
        raise PretraxError(f"{run.folder.path} names no task file.")
    names = {"train": settings.train, "dev": settings.valid}
    files = {split: local_path(str(name)) for split, name in names.items() if name}
    columns = Columns(dict(run.objective.settings.columns))
    data = TaskData.read(files, columns, settings.encoding, TaskOptions(unlabelled=NO_MARKER))
    return data.with_dev(DEV_SHARE, group_by_content=False)
