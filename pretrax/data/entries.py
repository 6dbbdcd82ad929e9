"""Cache entries: folders named by what went into them, built once and never read unfinished."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from pretrax.cache import cache_folder
from pretrax.errors import PretraxError
from pretrax.terminal import console

FORMAT = 4
"""Raise this when the same text and settings would give another tokenizer, split or store."""
MARKER = "complete.json"

_is_building_allowed = ContextVar("is_building_allowed", default=True)


class CacheMissError(Exception):
    """An entry that is not cached was requested inside `forbid_building`."""


@contextmanager
def forbid_building() -> Iterator[None]:
    """Make `cache_entry` raise `CacheMissError` in place of building an entry."""
    token = _is_building_allowed.set(False)
    try:
        yield
    finally:
        _is_building_allowed.reset(token)


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def cache_entry(purpose: str, key: object, build: Callable[[Path], object]) -> Path:
    """The folder for `key`, which `build` fills unless some process already has."""
    folder = cache_folder(purpose) / digest_of([FORMAT, key])
    if _is_complete(folder):
        return folder
    if not _is_building_allowed.get():
        raise CacheMissError(folder)
    with writing_to(folder.parent), _turn_at(folder):
        if _is_complete(folder):
            return folder
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            build(folder)
            _mark_complete(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    return folder


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        ours = Path(str(error.filename)).is_relative_to(folder)
        if not (ours or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            raise
        raise PretraxError(
            f"Cannot write to the cache at {folder}: {error.strerror}. "
            "Set PRETRAX_CACHE to a writable folder with room."
        ) from error


@contextmanager
def _turn_at(folder: Path) -> Iterator[None]:
    import filelock

    lock = filelock.FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=2)
    except filelock.Timeout:
        console.print(f"Waiting for another process to finish {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _mark_complete(folder: Path) -> None:
    sizes = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # or a power cut could keep the marker and lose the data
        sizes[str(path.relative_to(folder))] = path.stat().st_size
    (folder / MARKER).write_text(json.dumps(sizes))


def _is_complete(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / MARKER).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except OSError, ValueError:
        return False
