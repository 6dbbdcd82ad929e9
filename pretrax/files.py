"""Folders that one process writes to at a time, and files that appear in them whole."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import filelock

from pretrax.errors import PretraxError

LOCK, DRAFT = ".lock", ".draft"


def local_path(name: str | Path) -> Path:
    """Path alone would take gs://bucket for a folder called "gs:"."""
    if re.match(r"[a-z][a-z0-9]+:/", str(name)):
        raise PretraxError(
            f"{name} is not on a file system. Only a run folder may be in a bucket, written as "
            "text that starts with gs://. Name a local path, or mount the bucket."
        )
    return Path(name).expanduser()


def local_or_bucket(name: str | Path) -> Path:
    if not str(name).startswith("gs://"):
        return local_path(name)
    from etils import epath

    return cast(Path, epath.Path(name))


def in_bucket(path: Path) -> bool:
    """There, a file appears whole by itself, and nothing can be locked, renamed or appended to."""
    return str(path).startswith("gs://")


def absolute(path: Path) -> Path:
    return path if in_bucket(path) else path.resolve()


@contextlib.contextmanager
def locked(folder: Path, activity: str) -> Iterator[None]:
    """The system releases the lock when its process dies, however that happens."""
    if in_bucket(folder):
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise PretraxError(
            f"Another process is {activity} in {folder}. Wait, or name another folder."
        ) from None
    with lock:
        yield


def is_empty(folder: Path) -> bool:
    """Or missing."""
    if folder.exists() and not folder.is_dir():
        raise PretraxError(f"{folder} is a file. Name a new or empty folder.")
    return all(entry.name in (LOCK, DRAFT) for entry in folder.glob("*"))


def appears(file: Path, seconds: int = 60) -> bool:
    """For a file that another host wrote. NFS remembers that it was missing for up to a minute."""
    for _ in range(seconds):
        if file.exists():
            return True
        time.sleep(1)
    return False


@contextlib.contextmanager
def as_written(file: Path) -> Iterator[None]:
    """For reading a record that Pretrax wrote, and that somebody may have changed since."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise PretraxError(
            f"{file} is damaged or has been edited ({type(error).__name__}: {error}). "
            "Put the original back."
        ) from None


def read_versioned(file: Path, key: str, newest: int, kind: str, remedy: str) -> dict[str, Any]:
    """The JSON that says what a folder is, without its format's version."""
    try:
        stored = json.loads(file.read_bytes())
        version = int(stored.pop(key))
    except FileNotFoundError, ValueError, KeyError, TypeError, AttributeError:
        raise PretraxError(
            f"{file.parent} does not hold a {kind}: it has no {file.name} that Pretrax wrote. "
            f"Nothing in it was changed. {remedy}"
        ) from None
    if version > newest:
        raise PretraxError(
            f"{file.parent} has format {version}, and this Pretrax reads up to {newest}. "
            "Upgrade Pretrax."
        )
    return stored


def write_text(file: Path, text: str) -> None:
    write_bytes(file, text.encode())


def write_bytes(file: Path, content: bytes) -> None:
    if in_bucket(file):
        file.write_bytes(content)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_name(DRAFT).open("wb") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
    file.with_name(DRAFT).replace(file)


def write_json(file: Path, value: object, indent: int | None = 2) -> None:
    write_text(file, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def new_file(name: str | Path, suffix: str | None, overwrite: bool) -> Iterator[IO[bytes]]:
    """It is checked before the work, and appears whole after it."""
    path = local_path(name)
    if suffix and path.suffix.lower() != suffix:
        raise PretraxError(f"This writes a {suffix} file. Give {path} that ending.")
    if path.exists() and not overwrite:
        raise PretraxError(f"{path} exists. Name a new file, or add --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `folder` if all goes well."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    draft, earlier = scratch / "new", scratch / "earlier"
    try:
        draft.mkdir()
        yield draft
        if folder.exists():
            folder.rename(earlier)
        draft.rename(folder)
    finally:
        if earlier.exists() and not folder.exists():
            earlier.rename(folder)
        shutil.rmtree(scratch)
