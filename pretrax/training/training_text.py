"""The text that a run and its ancestors were trained on, for measuring overlap with it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pretrax.data.entries import CacheMissError
from pretrax.data.hashing import hash_pieces
from pretrax.data.holdout import Split
from pretrax.data.overlap import compare_texts, find_matches
from pretrax.data.parallel import Pair
from pretrax.data.pieces import Piece
from pretrax.data.selection import Selection
from pretrax.data.settings import DataSettings
from pretrax.data.sources import Source
from pretrax.data.spool import texts
from pretrax.data.survey import Survey
from pretrax.data.tasks.columns import Columns
from pretrax.data.tasks.options import TaskOptions
from pretrax.data.tasks.row_hashes import SeenRows
from pretrax.data.tasks.splits import TaskData
from pretrax.errors import PretraxError
from pretrax.files import local_path
from pretrax.objectives.tasks import TASKS
from pretrax.training.checkpoints import Checkpoints
from pretrax.training.run_corpus import MAX_UNCACHED_BYTES, select_training_text
from pretrax.training.run_folder import RunFolder
from pretrax.training.task_record import TaskRecord

MIN_FOUND_FRACTION = 0.5


@dataclass
class TrainingText:
    run: RunFolder
    includes_tasks: bool = True
    """Whether the rows of fine-tuning count as training text."""

    def measure_overlap(self, query: Sequence[Selection]) -> dict[str, Any]:
        """Return the entries of `Score.details` that give the overlap of `query` with this text.

        "training_overlap" is a fraction, or None if none is found and some text cannot be checked.
        "training_overlap_unknown" then gives the reason, and a fraction is a lower bound.
        """
        return self._build_details(compare_texts(query, self._lineage[0]).overlap)

    def measure_pairs(self, pairs: Iterable[Pair]) -> dict[str, Any]:
        """Return what `measure_overlap` does, for pairs of a source and a target."""
        pieces = (Piece(source.strip(), target=target.strip()) for source, target in pairs)
        shared_counts, lengths = self._count_shared_letters(pieces)
        return self._build_details(float(shared_counts.sum() / max(1, lengths.sum())))

    def find_texts(self, queries: Iterable[str]) -> np.ndarray:
        """Return whether most of each of `queries` occurs in the text that can be checked.

        A query of under 100 letters may be found only if it is a whole line of that text.
        """
        shared_counts, lengths = self._count_shared_letters(map(Piece, queries))
        return shared_counts > MIN_FOUND_FRACTION * lengths

    def _count_shared_letters(self, pieces: Iterable[Piece]) -> np.ndarray:
        """Return two rows: each piece's number of shared letters, and its number of letters."""
        columns = [np.zeros((2, 0), np.int64)]
        for matches in find_matches(hash_pieces(pieces), self._lineage[0]):
            lengths = matches.query.pieces["stop"] - matches.query.pieces["start"]
            columns.append(np.stack([matches.count_shared_letters(), lengths]))
        return np.hstack(columns)

    def _build_details(self, overlap: float) -> dict[str, Any]:
        if not (reasons := self._lineage[1]):
            return {"training_overlap": overlap}
        return {"training_overlap": overlap or None, "training_overlap_unknown": " ".join(reasons)}

    @cached_property
    def _lineage(self) -> tuple[list[Selection], list[str]]:
        """The training text that can be read, and the reasons why the rest cannot."""
        selections: list[Selection] = []
        reasons = []
        try:
            for run in self._list_runs():
                try:
                    selections += self._select_text(run)
                except PretraxError as error:
                    reasons.append(str(error))
        except PretraxError as error:
            reasons.append(str(error))
        return selections, reasons

    def _list_runs(self) -> Iterator[RunFolder]:
        """Yield the run, the run that it was initialized from, and so on. No code executes."""
        run = self.run
        visited = set()
        while str(run.path) not in visited:
            visited.add(str(run.path))
            yield run
            stored, resolved = run.read()
            if not stored["train"].get("init_from"):
                return
            run = RunFolder(stored["train"]["init_from"])
            weights = Checkpoints(run.checkpoints).fingerprint_weights()
            if weights is None or resolved.initial_weights not in (None, weights):
                raise PretraxError(f"train.init_from ({run.path.name}) is missing or has changed.")

    def _select_text(self, run: RunFolder) -> Sequence[Selection]:
        stored, resolved = run.read()
        if resolved.imported_from:
            raise PretraxError("The training text of an imported model is not known.")
        if stored["objective"]["name"] in TASKS:
            return _select_task_rows(run) if self.includes_tasks else []
        try:
            return select_training_text(run)
        except CacheMissError:
            raise PretraxError(
                f"The text of {run.path.name} is over {MAX_UNCACHED_BYTES // 10**6} MB and is not "
                f"in the cache. Run `pretrax prepare --config {run.path.name}`, then score again."
            ) from None
        except PretraxError:
            # Scores are shared, so the reason omits the error's local paths.
            raise PretraxError(f"The text of {run.path.name} is missing or has changed.") from None


def _select_task_rows(run: RunFolder) -> list[Selection]:
    """Return the text of the training file of a fine-tuned `run`, with any dev rows in it."""
    stored = run.read()[0]
    path = local_path(stored["data"]["train"])
    columns = Columns(dict(stored["objective"].get("columns", ())))
    record = TaskRecord.read(run.path) or TaskRecord(SeenRows())
    options = TaskOptions(record.format, record.header, record.unlabelled)
    error = PretraxError(f"The fine-tuning file {path.name} is unreadable or has changed.")
    try:
        task = TaskData.read({"train": path}, columns, stored["data"]["encoding"], options)
    except PretraxError:
        raise error from None
    known = SeenRows.from_items(task.kind, task.splits["train"], ())
    if inherited := TaskRecord.read(RunFolder(stored["train"]["init_from"]).path):
        known = known.merge(inherited.seen)
    if not np.isin(record.seen.training, known.training).all():
        raise error

    documents = []
    for item in task.splits["train"]:
        if task.kind == "tagging":
            documents.append(" ".join(item.texts))
        else:
            documents += item.texts
        if task.kind == "responses":
            documents.append(item.target)
    return [Selection(Split(Survey(Source.find(texts(documents), "train", DataSettings()))))]
