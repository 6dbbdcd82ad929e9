"""Which files of a task's directory hold which split."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pretrax.data.readers import format_of
from pretrax.data.records import listed
from pretrax.data.tasks.formats import SUFFIX_FORMATS
from pretrax.errors import PretraxError
from pretrax.terminal import console

SPLIT_NAMES = {
    "train": "train",
    "dev": "dev",
    "valid": "dev",
    "validation": "dev",
    "val": "dev",
    "testa": "dev",
    "test": "test",
    "testb": "test",
}
METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SHARD_NUMBER = re.compile(r"-(\d+)-of-(\d+)(-[0-9a-f]+)?|[-_]\d{5}(?=\.)")


class _SplitPath(NamedTuple):
    path: Path
    split: str
    dataset: str
    """The rest of the name, which the splits of one dataset share."""


def split_files(path: Path) -> dict[str, Path]:
    """Return the path of each split under `path`: a file, a directory or a glob of shards.

    A single file counts as "train".
    """
    if not path.is_dir():
        return {"train": path}
    entries = _list_entries(path)
    tables = [entry for entry in entries if entry.is_file() and format_of(entry) in SUFFIX_FORMATS]
    directories = [entry for entry in entries if entry.is_dir() and _list_tables(entry)]
    split_directories = [entry for entry in directories if entry.name.lower() in SPLIT_NAMES]
    texts = [entry for entry in entries if entry.is_file() and _is_text_file(entry)]
    for candidates in (tables, split_directories, texts):
        named = [each for entry in candidates if (each := _parse_name(entry))]
        if len(named) > 1 or any(each.split == "train" or not each.dataset for each in named):
            return _choose_splits(path, named, candidates)
    if len(tables) == 1:
        return {"train": tables[0]}
    if tables and len({_SHARD_NUMBER.sub("", table.name) for table in tables}) == 1:
        return {"train": _join_shards(tables, "train")}
    if not tables and len(directories) == 1:  # As in data/ or plain_text/ of a Hub dataset.
        return split_files(directories[0])
    contents = listed(entry.name for entry in tables or directories or entries) or "nothing"
    raise PretraxError(
        f"{path} has no train, dev or test file. It has {contents}. "
        "Rename its files, or name one of them."
    )


def list_shards(path: Path) -> list[Path]:
    """Return the files of one split in order. `path` is a file, a directory or a glob."""
    if path.is_file():
        return [path]
    if path.is_dir():
        shards = _list_tables(path)
    else:
        shards = sorted(path.parent.glob(path.name)) if "*" in path.name else []
    if not shards:
        raise PretraxError(f"There is no file {path}. Check the path.")
    return shards


def _list_entries(directory: Path) -> list[Path]:
    entries = sorted(directory.iterdir())
    return [e for e in entries if not e.name.startswith(".") and e.name not in METADATA_FILES]


def _list_tables(directory: Path) -> list[Path]:
    if not os.access(directory, os.R_OK | os.X_OK):
        return []
    entries = _list_entries(directory)
    return [entry for entry in entries if entry.is_file() and format_of(entry) in SUFFIX_FORMATS]


def _is_text_file(path: Path) -> bool:
    """Return whether `path` is named like train.txt or like CoNLL-2003's eng.train."""
    return format_of(path) in (".txt", "") or format_of(path)[1:] in SPLIT_NAMES


def _parse_name(path: Path) -> _SplitPath | None:
    name = _SHARD_NUMBER.sub("", path.name.lower())
    if split := SPLIT_NAMES.get(name.partition(".")[0]):
        return _SplitPath(path, split, "")
    if format_of(path)[1:] not in SPLIT_NAMES:
        name = name.rpartition(format_of(path) or " ")[0] or name
    words = re.split(r"[-_. ]", name)
    split_words = [word for word in words if word in SPLIT_NAMES]
    if len(split_words) != 1:
        return None
    # MNLI's dev_matched belongs to its train, and dev_mismatched is another dataset.
    dataset = "-".join(word for word in words if word not in (*split_words, "matched"))
    return _SplitPath(path, SPLIT_NAMES[split_words[0]], dataset)


def _choose_splits(
    directory: Path, named: Sequence[_SplitPath], candidates: Sequence[Path]
) -> dict[str, Path]:
    datasets = {each.dataset for each in named if each.split == "train"}
    datasets = datasets or {each.dataset for each in named}
    if "" not in datasets and len(datasets) > 1:
        raise PretraxError(
            f"{directory} holds several datasets: {listed(each.path.name for each in named)}. "
            "Give each its own directory, or name one file."
        )
    dataset = min(datasets)
    paths = defaultdict(list)
    for each in named:
        if each.dataset == dataset:
            paths[each.split].append(each.path)
    for each in named:  # A plain dev.csv also goes with reviews_train.csv.
        if not each.dataset and each.split not in paths:
            paths[each.split] = [o.path for o in named if (o.split, o.dataset) == (each.split, "")]
    used = {path for shards in paths.values() for path in shards}
    if unused := [path.name for path in candidates if path not in used]:
        console.print(f"{directory}: not a train, dev or test file, so not read: {listed(unused)}.")
    splits = [split for split in ("train", "dev", "test") if split in paths]
    return {split: _join_shards(paths[split], split) for split in splits}


def _join_shards(paths: Sequence[Path], split: str) -> Path:
    """Return the only one of `paths`, or a glob of them if they are all the shards of a split."""
    first = paths[0]
    number = _SHARD_NUMBER.search(first.name)
    joined = first
    if len(paths) > 1:
        if number:
            prefix = glob.escape(first.name[: number.start() + 1])
            joined = first.with_name(f"{prefix}[0-9]*{glob.escape(first.name[number.end() :])}")
        shards = list_shards(joined) if number else [first]
        if others := sorted(set(paths) ^ set(shards)):
            raise PretraxError(f"{first} and {others[0]} are both {split} files. Keep one.")
    if number and number[2] and int(number[2]) != len(paths):
        raise PretraxError(
            f"{first} is one of {int(number[2])} {split} shards, but its directory has "
            f"{len(paths)}. Download the split again, or name the files to read."
        )
    return joined
