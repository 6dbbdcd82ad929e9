"""The training, validation and test text of a corpus, before it is tokenized."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pretrax.data.entries import FORMAT, digest_of
from pretrax.data.holdout import Split
from pretrax.data.parallel import Pair
from pretrax.data.selection import Selection
from pretrax.data.settings import DataSettings
from pretrax.data.sources import Source
from pretrax.data.survey import Survey

HELD_OUT_PARTS = ("valid", "test")


@dataclass(frozen=True)
class Partition:
    mixture: tuple[Split, ...]
    """The sources of `data.train`."""
    given: dict[str, Split]
    """The sources of `data.valid` and `data.test`, by part."""

    @classmethod
    def find(cls, settings: DataSettings) -> Self:
        """Return the sources of `settings` with their held-out parts, before copies are removed."""
        held: tuple[str, ...] = ()
        if not settings.valid:
            held = tuple(part for part in HELD_OUT_PARTS if not getattr(settings, part))
        mixture = []
        columns = None
        for names, _ in settings.mixture():
            source = Source.find(names, "train", settings, columns)
            mixture.append(Split(Survey(source), held, settings.held_out))
            columns = columns or source.columns
        return cls(tuple(mixture), cls.find_given(settings, columns).given)

    @classmethod
    def find_given(cls, settings: DataSettings, columns: Pair | None) -> Self:
        """Return `data.valid` and `data.test` alone. `columns` are those of the training pairs."""
        given = {
            part: Split(Survey(Source.find(names, part, settings, columns)))
            for part in HELD_OUT_PARTS
            if (names := getattr(settings, part))
        }
        return cls((), given)

    @property
    def splits(self) -> tuple[Split, ...]:
        return (*self.mixture, *self.given.values())

    @property
    def has_removals(self) -> bool:
        """Whether copies were removed, or avoided by holding out other text."""
        return any(split.removed or split.test_phase != Split.test_phase for split in self.splits)

    def fingerprint_mixture(self) -> str:
        """Return a digest of the files of `data.train`, and of how they are read and divided."""
        return digest_of([FORMAT, [split.key() for split in self.mixture]])

    def select(self, part: str) -> tuple[Selection, ...]:
        """Return the text of `part`, which is empty if there is no such part."""
        if part in self.given:
            return (Selection(self.given[part]),)
        return tuple(Selection(split, part) for split in self.mixture if part in split.parts)

    def replace_splits(self, splits: Sequence[Split]) -> Partition:
        """Return a partition whose `splits` are `splits`."""
        source_count = len(self.mixture)
        given = dict(zip(self.given, splits[source_count:], strict=True))
        return Partition(tuple(splits[:source_count]), given)

    def refuse_shared_files(self) -> None:
        for split, other in itertools.product(self.mixture, self.given.values()):
            split.source.refuse_overlap(other.source)
        for split, other in itertools.combinations(self.mixture, 2):
            if split.held:  # one would train on what the other holds out
                split.source.refuse_overlap(other.source)
