"""List the files that a path, a glob, a directory or an archive stands for."""

import functools
import glob
import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pretrax.data import records
from pretrax.data.archives import extract_archive, is_archive
from pretrax.data.file_types import format_of
from pretrax.data.readers import READERS
from pretrax.data.settings import DataSettings, Names
from pretrax.data.split_names import find_split_words, has_held_out_word, identify_splits
from pretrax.errors import PretraxError
from pretrax.terminal import console

_MAX_ARCHIVE_DEPTH = 3
_METADATA = re.compile(r"dataset_(info|infos|dict)\.json|state\.json|cache-[0-9a-f]{16}.*\.arrow")
"""What the `datasets` library saves beside a data set's records."""
_DOCUMENTATION = re.compile(
    r"(README|LICEN[CS]E|COPYING|NOTICE|CHANGELOG|CITATION|AUTHORS|_SUCCESS)([-_.].*)?"
    r"|(?i:(readme|licen[cs]e|(check|md5|sha\d+)sums?)(\.(txt|md|rst))?)"
)


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    other_format_count: int
    """The number of files in its directories that are not read because of their format."""
    other_split_count: int
    """The number of files that are not read because they belong to another split."""


def list_files(name: str, part: str, settings: DataSettings) -> Listing:
    """Return the files of `name` that data.`part` reads, in sorted order."""
    root, matches = _find_matches(name, part)
    # Files by their paths below `root`, which continue through archives.
    files: dict[Path, Path] = {}
    seen: set[Path] = set()
    for match in matches:
        if match.is_dir() or is_archive(match):
            prefix = match.relative_to(root)
            selected = _select_by_format(match, settings, seen)
            files |= {prefix / relative_path: file for relative_path, file in selected.items()}
        elif match == root or not _METADATA.fullmatch(match.name):
            files[match.relative_to(root)] = match
        else:
            seen.add(match)
    if not files:
        raise PretraxError(
            f"data.{part}: {name} holds no .txt, .jsonl, .csv, .tsv, .parquet or .arrow file of "
            "data. Set data.format to the format of its files, or name them with a glob such as "
            "'corpus/**/*.md'."
        )
    selected_paths = _select_by_split(list(files), name, root, part, settings)
    selected_files = sorted({files[path] for path in selected_paths})
    for file in selected_files:
        if not (file.is_file() and os.access(file, os.R_OK)):
            raise PretraxError(
                f"data.{part}: {file} is not a file that you can read. Text is read more than "
                "once, so save the output of a pipe to a file first."
            )
    other_format_count = len(seen - set(files.values()))
    return Listing(selected_files, other_format_count, len(files) - len(selected_paths))


def _find_matches(name: str, part: str) -> tuple[Path, list[Path]]:
    """Return the part of `name` before any wildcard, and the paths that `name` matches."""
    path = Path(name).expanduser()
    try:
        if path.exists():
            return path, [path]
        found = glob.iglob(str(path), recursive=True)  # noqa: PTH207 (the pattern may be absolute)
        matches = sorted(map(Path, found))
    except OSError, ValueError:  # `name` is a document, not a path
        matches = []
    if not matches:
        raise PretraxError(
            f"data.{part}: no file matches {name[:200]!r}, seen from {Path.cwd()}. Give a file, "
            "a directory, a glob or tfds:NAME; in Python, wrap strings in pretrax.texts(...)."
        )
    static_parts = itertools.takewhile(lambda each: not _has_wildcard(each), path.parts)
    return Path(*matches[0].parts[: len(list(static_parts))]), matches


def _has_wildcard(component: str) -> bool:
    without_escapes = re.sub(r"\[[*?[]\]", "", component)
    return glob.escape(without_escapes) != without_escapes


def _select_by_format(
    container: Path, settings: DataSettings, seen: set[Path], depth: int = 0
) -> dict[Path, Path]:
    """Return the readable files of a directory or archive by relative path. Add all to `seen`."""
    if depth > _MAX_ARCHIVE_DEPTH:
        raise PretraxError(f"{container} is nested in over {_MAX_ARCHIVE_DEPTH} archives.")
    directory = container if container.is_dir() else extract_archive(container)
    names = glob.iglob("**", root_dir=directory, recursive=True)  # noqa: PTH207 (skips dot files)
    files = {Path(name): directory / name for name in names if not (directory / name).is_dir()}
    seen.update(files.values())
    files = {path: file for path, file in files.items() if not _METADATA.fullmatch(path.name)}
    known = {path: file for path, file in files.items() if format_of(path) in READERS}
    documentation = set(filter(_is_documentation, files))
    if settings.format not in (None, "text"):  # A README.txt holds no records.
        known = {path: file for path, file in known.items() if path not in documentation}
    if known.keys() - documentation or files.keys() == documentation:
        return known
    # Only now, because an archive often stays beside the files that were extracted from it.
    selected: dict[Path, Path] = {}
    for path, file in files.items():
        if is_archive(file):
            seen.remove(file)
            members = _select_by_format(file, settings, seen, depth + 1)
            selected |= {path / member: extracted for member, extracted in members.items()}
        elif settings.format and path not in documentation:
            selected[path] = file
    return selected


def _is_documentation(path: Path) -> bool:
    has_records = format_of(path) in READERS and format_of(path) != ".txt"
    return bool(_DOCUMENTATION.fullmatch(path.name)) and not has_records and not is_archive(path)


def _select_by_split(
    paths: list[Path], name: str, root: Path, part: str, settings: DataSettings
) -> list[Path]:
    """Return those of the relative `paths` that belong to data.`part`."""
    if settings.include_split_files:
        return paths
    # A glob that spells out a split, such as test-*.parquet, asks for it.
    requested = find_split_words("/".join(Path(name).expanduser().parts[len(root.parts) :]))
    splits = identify_splits(paths, requested, settings.format not in (None, "text"))
    if part == "train":
        selected = _select_training_files(paths, splits, name)
        if suspects := [path for path in selected if has_held_out_word(path, requested)]:
            print_once(
                f"data.train: {name} has files whose paths have a word such as test or valid, and "
                f"which are trained on: {_describe_paths(suspects)}. If they are validation or "
                "test text, move them, or narrow data.train with a glob."
            )
        return selected
    selected = _select_held_out_files(paths, splits, name, part, settings)
    # Files whose paths name another split are left out as expected.
    if unassigned := set(paths) - set(selected) - splits.keys():
        print_once(
            f"data.{part}: only the {part} files of {name} are scored, and not "
            f"{_describe_paths(unassigned)}. To score on all, set data.include_split_files=True."
        )
    return selected


def _select_training_files(paths: list[Path], splits: dict[Path, str], name: str) -> list[Path]:
    selected = [path for path in paths if splits.get(path, "train") == "train"]
    held_out = set(paths) - set(selected)
    if not selected:
        raise PretraxError(
            f"data.train: {name} holds only validation and test files: "
            f"{_describe_paths(held_out)}. To train on them, name them or set "
            "data.include_split_files=True."
        )
    if held_out:
        print_once(
            f"data.train: {name} has validation or test files, which are not trained on: "
            f"{_describe_paths(held_out)}. To score on them, give it as data.valid or data.test "
            "too. To train on them, set data.include_split_files=True."
        )
    return selected


def _select_held_out_files(
    paths: list[Path], splits: dict[Path, str], name: str, part: str, settings: DataSettings
) -> list[Path]:
    """Return the files of `part` or, if there is none, those that no other setting claims."""
    if selected := [path for path in paths if splits.get(path) == part]:
        return selected
    held_out = [path for path in paths if splits.get(path, "train") != "train"]
    if not held_out:
        return paths
    is_training_source = any(_includes_source(each, name) for each, _ in settings.mixture())
    if is_training_source or "train" in splits.values():
        raise PretraxError(
            f"data.{part}: {name} holds training text and no {part} file. "
            f"Name the files to score on, such as {_describe_paths(held_out)}."
        )
    other_part = splits[held_out[0]]
    if not _includes_source(getattr(settings, other_part), name):
        return paths
    if selected := [path for path in paths if path not in splits]:
        return selected
    raise PretraxError(
        f"data.{part}: {name} holds no {part} file, and data.{other_part} reads "
        f"{_describe_paths(held_out)}. Give data.{part} files of its own, or leave it unset."
    )


def _includes_source(names: Names | None, name: str) -> bool:
    """Return whether `name` is among `names`, however their paths are spelled."""
    if isinstance(names, str):
        names = (names,)
    path = Path(name).expanduser().resolve()
    return any(Path(each).expanduser().resolve() == path for each in names or ())


def _describe_paths(paths: Iterable[Path]) -> str:
    names = sorted(map(str, paths))
    return f"{records.listed(names)} ({len(names):,} in all)"


@functools.cache
def print_once(message: str) -> None:
    """Print a note about a source only once, though a command resolves it several times."""
    console.print(message)
