"""task_rows.json: the task rows that a run and its ancestors have seen, as hashes."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self, runtime_checkable

import numpy as np

from pretrax.data.corpus import Corpus
from pretrax.data.tasks.row_hashes import HASH_DTYPE, Hashes, SeenRows
from pretrax.files import as_written, write_json
from pretrax.training.material import Material
from pretrax.training.run_corpus import write_text_fingerprint

RECORD_FILE = "task_rows.json"


@dataclass(frozen=True)
class TaskRecord:
    seen: SeenRows
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the texts and targets of each split, by the setting that names its file."""
    unlabelled: list[str] | None = None
    """The markers of unlabelled rows, if the user gave them."""
    has_format_1_splits: bool = False
    """Whether the run began in format 1, whose rules chose its rows and its dev split."""
    format: str | None = None
    header: bool | None = None
    """These two are the `TaskOptions` with which the files were read."""

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Return the record in the run `directory`, or None if it has none."""
        file = directory / RECORD_FILE
        if not file.exists():
            return None
        with as_written(file):
            fields = json.loads(file.read_bytes())
            seen = fields["seen"]
            fields["seen"] = SeenRows(
                _decode_hashes(seen["training"]), _decode_hashes(seen["dev"]), seen["complete"]
            )
            return cls(**fields)

    def write(self, directory: Path) -> None:
        seen = {
            "training": _encode_hashes(self.seen.training),
            "dev": _encode_hashes(self.seen.dev),
            "complete": self.seen.complete,
        }
        write_json(directory / RECORD_FILE, vars(self) | {"seen": seen})


@runtime_checkable
class TaskMaterial(Protocol):
    record: TaskRecord


@runtime_checkable
class CorpusMaterial(Protocol):
    corpus: Corpus


def write_task_record(directory: Path, material: Material) -> None:
    """Write a task's record. Pretraining inherits the seen rows of the run that it starts from.

    Pretraining also writes the fingerprint of its files.
    """
    if isinstance(material, CorpusMaterial):
        write_text_fingerprint(directory, material.corpus.partition)
    if isinstance(material, TaskMaterial):
        material.record.write(directory)
    elif material.source and (inherited := TaskRecord.read(material.source.folder.path)):
        TaskRecord(inherited.seen).write(directory)


def _encode_hashes(hashes: Hashes) -> str:
    return base64.b64encode(hashes.astype(HASH_DTYPE).tobytes()).decode()


def _decode_hashes(text: str) -> Hashes:
    return np.frombuffer(base64.b64decode(text, validate=True), HASH_DTYPE)
