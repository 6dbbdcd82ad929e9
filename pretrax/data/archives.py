"""Extract tar and zip archives into the cache, where they are read as directories."""

import errno
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from xopen import xopen

from pretrax.data import records
from pretrax.data.digests import content_digest
from pretrax.data.entries import cache_entry, writing_to
from pretrax.data.file_types import format_of
from pretrax.errors import PretraxError

_EXTENSIONS = (".zip", ".tar", ".tgz", ".tbz2", ".txz")

Member = tuple[str, int, IO[bytes]]
"""The name, the size in bytes and the content of a regular file in an archive."""


def is_archive(path: Path) -> bool:
    return format_of(path) in _EXTENSIONS


def extract_archive(path: Path) -> Path:
    """Return a directory in the cache that holds the regular files of the archive `path`."""

    def build(entry: Path) -> None:
        directory = entry / "files"
        directory.mkdir()
        read_members = _read_zip if format_of(path) == ".zip" else _read_tar
        with records.reading(path), writing_to(entry.parent):
            for member in read_members(path):
                _write_member(path, member, directory)

    return cache_entry("archives", content_digest([path]), build) / "files"


def _read_zip(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if not info.is_dir():
                with archive.open(info) as content:
                    yield info.filename, info.file_size, content


def _read_tar(path: Path) -> Iterator[Member]:
    with xopen(path, "rb", threads=0) as file, tarfile.open(fileobj=file, mode="r|") as archive:
        for info in archive:
            if info.isfile() and (content := archive.extractfile(info)):
                yield info.name, info.size, content
        # The decompressor verifies its checksum only at the end of the stream.
        while file.read(1 << 20):
            pass


def _write_member(archive: Path, member: Member, directory: Path) -> None:
    name, size, content = member
    relative_path = Path(name.lstrip("/"))
    if ".." in relative_path.parts:
        raise PretraxError(f"{archive} has a member outside its root, {name!r}. Repack it.")
    if size > shutil.disk_usage(directory).free:
        raise OSError(errno.ENOSPC, f"{name} in {archive} needs {size:,} bytes")
    destination = directory / relative_path
    destination.parent.mkdir(parents=True, exist_ok=True)
    with destination.open("wb") as file:
        shutil.copyfileobj(content, file)
