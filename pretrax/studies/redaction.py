"""Remove this machine's directories from a comparison that is written for others to read."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

PATH_START = r"(?:(?<![\w/.*~<)\]}+-])|(?<=file://))"
PATH_ROOT = r"(?:~|\.\.)?/(?=[^\s/])"
PATH_TAIL = r"""(?:[^\s'",;:)\]]*[^\s'",;:)\].])?"""
QUOTED_PATH = r"(?<=')/[^'\n]+(?=')"


def shorten_paths(paths: Sequence[str | Path], min_depth: int = 1) -> list[str]:
    """Return the fewest last components of each path, at least `min_depth`, that tell it apart."""
    home = PurePosixPath(Path.home())
    components = []
    for path in map(PurePosixPath, paths):
        if home.name and path.is_relative_to(home):
            components.append(("~", *path.relative_to(home).parts))
        else:
            components.append(path.parts[path.is_absolute() :])
    suffix_counts = Counter(
        parts[start:] for parts in set(components) for start in range(len(parts))
    )
    names = []
    for parts in components:
        depth = min_depth
        while depth < len(parts) and suffix_counts[parts[-depth:]] > 1:
            depth += 1
        names.append("/".join(parts[-depth:]))
    return names


def redact_paths(value: Any) -> Any:
    """Return `value` with each path that leaves the working directory cut to its last components.

    `value` is text, or lists and dicts of it. Different paths keep different names.
    """
    texts = list(_iterate_texts(value))
    pattern = _compile_pattern(_list_known_paths(texts))
    paths = list({path for text in texts for path in pattern.findall(text)})
    names = dict(zip(paths, shorten_paths(paths), strict=True))

    def redact(item: Any) -> Any:
        if isinstance(item, str):
            return pattern.sub(lambda match: names[match[0]], item)
        if isinstance(item, dict):
            return {redact(key): redact(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [redact(entry) for entry in item]
        return item

    return redact(value)


def _iterate_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _iterate_texts(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_texts(item)


def _list_known_paths(texts: Iterable[str]) -> set[str]:
    """Return the ancestors of home, the working directory, and each path that is a whole value."""
    arguments = []
    for text in texts:
        if text.startswith("pretrax "):
            arguments += [word.split("=", 1)[-1] for word in _split_command(text)]
        else:
            arguments.append(text)
    directories = [Path.home(), Path.cwd()]
    for argument in arguments:
        is_sentence = argument.endswith(".")
        if argument.startswith("/") and not is_sentence:
            directories += [Path(path).parent for path in re.split(",(?=/)", argument)]
    return {str(path) for directory in directories for path in (directory, *directory.parents)}


def _split_command(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return []


def _compile_pattern(known_paths: Iterable[str]) -> re.Pattern[str]:
    """Match a path up to a delimiter. Within quotes or `known_paths`, it may contain one."""
    delimited = [path for path in known_paths if re.search(r"""[\s'",;:)\]]""", path)]
    prefixes = [re.escape(path) for path in sorted(delimited, key=len, reverse=True)]
    return re.compile(
        f"{QUOTED_PATH}|{PATH_START}(?:{'|'.join([*prefixes, PATH_ROOT])}){PATH_TAIL}"
    )
