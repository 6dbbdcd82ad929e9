"""From what the user typed to the inputs of a corpus."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from pretrax.data import parallel
from pretrax.data.builtin import builtin_corpus
from pretrax.data.digests import content_digest
from pretrax.data.entries import digest_of
from pretrax.data.formats import check_format, resolve_format
from pretrax.data.listing import list_files
from pretrax.data.pieces import Piece, cut
from pretrax.data.readers import READERS, read_text
from pretrax.data.records import Fragment
from pretrax.data.settings import DataSettings, Names
from pretrax.errors import PretraxError
from pretrax.terminal import console


class Input(Protocol):
    """A file, or the part of one that a TFDS split takes."""

    @property
    def path(self) -> Path: ...

    @property
    def rows(self) -> range: ...

    def key(self) -> object:
        """Whatever decides its text, apart from its bytes and the settings."""

    def read(self, settings: DataSettings, skipped: Counter[str]) -> Iterator[Fragment]: ...


@dataclass(frozen=True)
class File:
    path: Path
    extension: str
    """Selects the reader."""
    rows = range(sys.maxsize)

    def key(self) -> object:
        return self.extension

    def read(self, settings: DataSettings, skipped: Counter[str]) -> Iterator[Fragment]:
        return READERS.get(self.extension, read_text)(self.path, settings, skipped)


@dataclass(frozen=True)
class Source:
    """Inputs that are read end to end as one corpus."""

    label: str
    inputs: tuple[Input, ...]
    other_files: int
    """How many files in its folders are of no known format."""
    settings: DataSettings
    files: parallel.Files = ()
    columns: parallel.Pair | None = None
    """Of parallel text in tables: the source's and the target's."""
    other_split_count: int = 0
    """The number of files that are left out because they belong to another split."""

    @classmethod
    def find(
        cls,
        names: Names | None,
        part: str,
        settings: DataSettings,
        columns: parallel.Pair | None = None,
    ) -> Self:
        """`columns` are those of the training pairs, which keeps their direction in other files."""
        if settings.parallel and (names is None or "'tfds:" in repr(names)):
            raise PretraxError(
                f"data.{part} must name files of pairs: a table of two columns, or two aligned "
                "files, as in \"['train.en', 'train.de']\"."
            )
        if names is None:
            path = builtin_corpus()
            return cls("the built-in corpus", (File(path, path.suffix),), 0, settings)
        names = (names,) if isinstance(names, str) else names
        inputs: list[Input] = []
        by_name = []
        other_files = other_split_count = 0
        for name in names:
            if name.startswith("tfds:"):
                from pretrax.data import tfds

                inputs += tfds.shards(name.removeprefix("tfds:"), part, settings.field)
            else:
                listing = list_files(name, part, settings)
                for path in listing.files:
                    check_format(path, settings)
                    inputs.append(File(path, resolve_format(path, settings)))
                other_files += listing.other_format_count
                other_split_count += listing.other_split_count
                by_name.append(listing.files)
        label = f"data.{part} ({', '.join(names)})"
        if not inputs:
            raise PretraxError(f"{label} holds no text.")
        columns = parallel.columns_of(by_name, settings, columns) if settings.parallel else None
        return cls(label, tuple(inputs), other_files, settings, by_name, columns, other_split_count)

    def pieces(self, skipped: Counter[str]) -> Iterator[Piece]:
        skipped["files of other formats"] += self.other_files
        skipped["files of other splits"] += self.other_split_count
        if self.settings.parallel:
            pairs = parallel.read_pairs(self.files, self.settings, skipped, self.columns)
            yield from (Piece(source, target=target) for source, target in pairs)
            return
        for each in self.inputs:
            yield from cut(each.read(self.settings, skipped))

    def refuse_overlap(self, held_out: Self) -> None:
        """Scores on text that was trained on mislead. Naming one source twice is no accident."""
        if self.inputs == held_out.inputs:
            console.print(f"Note: {held_out.label} is the training text itself.")
            return
        theirs = {each.path.resolve(): each.rows for each in held_out.inputs}
        for each in self.inputs:
            rows = theirs.get(each.path.resolve(), range(0))
            if max(rows.start, each.rows.start) < min(rows.stop, each.rows.stop):
                raise PretraxError(
                    f"{self.label} and {held_out.label} share text from {each.path}. "
                    "Narrow data.train with a glob or a slice that leaves it out."
                )

    def key(self) -> str:
        """Changes with the files' bytes and the way they are read, but not with their place."""
        options = self.settings.model_dump(include={"field", "document", "encoding"})
        options |= {"parallel": self.columns} if self.settings.parallel else {}
        if self.settings.header is not None:
            options["header"] = self.settings.header
        if self.other_split_count:
            options["other_split_count"] = self.other_split_count
        content = content_digest([each.path for each in self.inputs])
        return digest_of([options, self.other_files, [each.key() for each in self.inputs], content])
