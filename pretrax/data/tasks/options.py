"""What a user states about task files where their names and content are not enough."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

NO_MARKER = "none"


@dataclass(frozen=True)
class TaskOptions:
    format: str | None = None
    """The layout of the files. By default it follows from the suffix."""
    header: bool | None = None
    """Whether a table whose columns are given by number has a header."""
    unlabelled: str | int | Sequence[str | int] | None = None
    """The values that mark a row as unlabelled. "none" makes every value a label."""

    def get_markers(self) -> list[str] | None:
        """Return `unlabelled` as a list of strings, or None if it was not given."""
        if self.unlabelled is None:
            return None
        if isinstance(self.unlabelled, str | int):
            markers = [str(self.unlabelled)]
        else:
            markers = list(map(str, self.unlabelled))
        return [] if markers == [NO_MARKER] else markers


class TunedTask(NamedTuple):
    """What a fine-tuned run knows of its task. It decides for other files of the same kind."""

    kind: str
    labels: Sequence[str]
    markers: Sequence[str] | None


DEFAULT_OPTIONS = TaskOptions()
