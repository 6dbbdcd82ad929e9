"""Recognize the training, validation and test files of a data set by their paths."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pretrax.data.file_types import COMPRESSIONS, format_of
from pretrax.data.formats import RECORD_FORMATS
from pretrax.data.readers import READERS

_GENERIC_WORDS = ("eval", "evaluation", "heldout", "holdout")
"""These denote validation text unless another word decides, as in heldout/test.jsonl."""
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "devset", "newsdev"), "valid"),
    **dict.fromkeys(("valset", "devel", "development", "testa", *_GENERIC_WORDS), "valid"),
    **dict.fromkeys(("test", "testing", "testset", "devtest", "newstest", "tst", "testb"), "test"),
}
_COMMON_TITLES = ("evaluation", "development", "testing")
"""Many documents have these titles, so a text file needs a training counterpart to be a split."""
_SHARD_WORDS = ("of", "part", "shard", "chunk", "set", "split", "data")
_TEXT_EXTENSIONS = ("", ".txt", ".raw", ".tokens", *(f".{word}" for word in _SPLIT_WORDS))


class _Mention(NamedTuple):
    """An occurrence of a split's word in one component of a path."""

    path: Path
    component: str
    word: str
    template: tuple[str, ...]
    """The path up to `component` with "*" for `word`, which the other splits' paths share."""

    @property
    def split(self) -> str:
        return _SPLIT_WORDS[self.word]


def find_split_words(name: str) -> set[str]:
    """Return the words of `name` that can denote a split."""
    return _SPLIT_WORDS.keys() & _list_words(name)


def has_held_out_word(path: Path, ignored_words: Collection[str]) -> bool:
    """Return whether `path` has a word that can denote the validation or test split."""
    words = find_split_words(str(path)).difference(ignored_words)
    return any(_SPLIT_WORDS[word] != "train" for word in words)


def identify_splits(
    paths: Collection[Path], ignored_words: Collection[str] = (), are_records: bool = False
) -> dict[Path, str]:
    """Return "train", "valid" or "test" for each of the relative `paths` that names a split.

    A word such as "test" names a split where it is all of a name (test.jsonl, dev/a.txt,
    wiki.valid.txt, test-00000-of-00001.parquet), anywhere in the name of a file of records
    (reviews_test.jsonl), and where another file is its counterpart (en-test.raw beside
    en-train.raw). So latest.txt, test_cricket.txt and dev/index.md name none.

    Args:
        paths: The files of one source.
        ignored_words: Words that name no split here.
        are_records: Whether every file holds records, whatever its extension.
    """
    mentions = [mention for path in paths for mention in _find_mentions(path)]
    confirmed = _match_exact_counterparts(mentions) | _match_similar_counterparts(mentions, paths)
    splits: dict[Path, str] = {}
    for mention in sorted(mentions, key=_rank_mention):
        if mention.word in ignored_words:
            continue
        if mention in confirmed or _is_unambiguous(mention, are_records):
            splits.setdefault(mention.path, mention.split)
    return splits


def _rank_mention(mention: _Mention) -> tuple[bool, bool]:
    """Return a sort key that puts first the mention that decides a path's split."""
    return mention.split == "train", mention.word in _GENERIC_WORDS


def _match_exact_counterparts(mentions: Sequence[_Mention]) -> set[_Mention]:
    """Return the held-out mentions whose template another split has too."""
    splits: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for mention in mentions:
        if mention.split == "train" or _can_name_text_split(mention):
            splits[mention.template].add(mention.split)
    return {
        mention
        for mention in mentions
        if mention.split != "train"
        and ("train" in splits[mention.template] or len(splits[mention.template]) > 1)
    }


def _match_similar_counterparts(
    mentions: Sequence[_Mention], paths: Collection[Path]
) -> set[_Mention]:
    """Return mentions such as a_test.txt beside a.txt or b_train.txt, if most files are such.

    Among many other documents, Turing_test.txt beside Turing.txt is a coincidence.
    """
    candidates = [each for each in mentions if each.split != "train" and _can_name_text_split(each)]
    if not candidates:
        return set()
    names = set(map(_normalize_path, paths))
    training = [each for each in mentions if each.split == "train" and _can_name_text_split(each)]
    training_directories = {each.path.parent for each in training}
    related_names = {_normalize_path(each.path) for each in training}
    matched = set()
    for mention in candidates:
        base_name = tuple(part for part in mention.template if part != "*")
        if base_name in names or mention.path.parent in training_directories:
            matched.add(mention)
            related_names |= {base_name, _normalize_path(mention.path)}
    if 2 * len(related_names & names) > len(names):
        return matched
    return set()


def _can_name_text_split(mention: _Mention) -> bool:
    """Return whether `mention` is in the name of a plain text file, and is no common title."""
    is_text = format_of(mention.path) in _TEXT_EXTENSIONS
    return is_text and mention.component == mention.path.name and mention.word not in _COMMON_TITLES


def _normalize_path(path: Path) -> tuple[str, ...]:
    """Return the directories of `path` and the words of its name, which numbered shards share."""
    return *path.parts[:-1], *_list_words(_strip_extension(path.name))


def _list_words(name: str) -> list[str]:
    """Return the lower-case runs of letters in `name`, where camelCase is two words."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+", re.sub(r"held[-_ ]out", "heldout", separated))


def _find_mentions(path: Path) -> Iterator[_Mention]:
    for depth, component in enumerate(path.parts):
        words = _list_words(_strip_extension(component))
        for index, word in enumerate(words):
            if word in _SPLIT_WORDS:
                template = (*path.parts[:depth], *words[:index], "*", *words[index + 1 :])
                yield _Mention(path, component, word, template)


def _strip_extension(name: str) -> str:
    path = Path(name)
    if path.suffix.lower() in COMPRESSIONS:
        path = Path(path.stem)
    if format_of(path) in READERS:
        return path.stem
    return path.name


def _is_unambiguous(mention: _Mention, are_records: bool) -> bool:
    """Return whether `mention` names a split, whatever other files there are."""
    extension = format_of(mention.path)
    if are_records or extension in RECORD_FORMATS:
        if mention.component == mention.path.name and mention.word not in _COMMON_TITLES:
            return True
    elif extension not in (".txt", "") or mention.word in _COMMON_TITLES:
        return False  # documentation or source code
    for section in mention.component.split("."):
        if [word for word in _list_words(section) if word not in _SHARD_WORDS] == [mention.word]:
            return True
    return False
