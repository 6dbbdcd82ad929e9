"""A yardstick as a study names it, with a key that follows its options and its files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pretrax.data.digests import content_digest
from pretrax.data.entries import digest_of
from pretrax.data.settings import DataSettings
from pretrax.data.sources import Source
from pretrax.data.tasks.columns import Columns
from pretrax.data.tasks.directories import list_shards, split_files
from pretrax.data.tasks.splits import TaskData
from pretrax.errors import PretraxError
from pretrax.evaluation.yardsticks import OF_TEXT, task_path

REVISION = 3
"""Raise it when a scoring method changes, so that no stored score is ranked with a new one."""


class Measure(NamedTuple):
    name: str
    source: str
    options: dict[str, Any]
    """For `Evaluation`."""
    key: str
    """Changes with the options and with what a task's files hold."""

    @classmethod
    def of(cls, source: str | Path, split: str, **text_options: Any) -> Self:
        """Reads a task once, so that a fault in it is met before any long work."""
        options: dict[str, Any] = {"split": split}
        if source in OF_TEXT:
            options |= text_options
            key = digest_of([*_describe_text(source, options), REVISION])
            return cls(str(source), str(source), options, key)
        files = split_files(path := task_path(source).resolve())
        if TaskData.read(files, Columns(), "utf-8").kind in ("spans", "responses"):
            raise PretraxError(f"{source} cannot be scored without fine-tuning. Leave it out.")
        shards = [shard for file in files.values() for shard in list_shards(file)]
        held = [list(files), content_digest(shards), REVISION]
        return cls(Path(source).name or path.name, str(path), options, digest_of([held, options]))

    def renewed(self) -> Self:
        """With the key of the present revision, and of the task as it is now."""
        return self._replace(key=self.of(self.source, **self.options).key)

    def to_first_revision(self) -> Self:
        """Return a yardstick of held-out text with the key that format 1 stored it under."""
        return self._replace(key=digest_of(_describe_text(self.source, self.options)))


def _describe_text(source: str | Path, options: dict[str, Any]) -> list[Any]:
    """Return what identifies a yardstick of held-out text: a named text by its content."""
    content = None
    if text := options.get("text"):
        content = Source.find(str(text), "test", DataSettings()).key()
    return [source, content, options | {"text": None}]


def measures_of(sources: Sequence[str | Path], split: str, **text_options: Any) -> list[Measure]:
    return distinct([Measure.of(source, split, **text_options) for source in sources])


def distinct(measures: Sequence[Measure]) -> list[Measure]:
    """Without repeats, of which the last counts. Tasks that share a name go by their paths."""
    latest = {measure.source: measure for measure in measures}.values()
    kept = list({measure.key: measure for measure in latest}.values())
    names = [measure.name for measure in kept]
    return [m._replace(name=m.source) if names.count(m.name) > 1 else m for m in kept]


def check_apart(choosing: Sequence[Measure], reported: Sequence[Measure]) -> None:
    """Refuses a task whose rows would both choose a rate and be reported."""
    for measure in choosing:
        both = any(other.source == measure.source for other in reported)
        if measure.source in OF_TEXT or not Path(measure.source).exists():
            continue
        splits = TaskData.read(split_files(Path(measure.source)), Columns(), "utf-8").splits
        if splits.keys() == {"test"} or (both and "test" not in splits):
            raise PretraxError(
                f"{measure.name} would choose the rate on the rows that are reported. To do both, "
                "a task's folder needs a dev and a labelled test file."
            )
