"""A hash of what files hold, which is remembered until they are touched."""

import hashlib
import time
from pathlib import Path

from pretrax.data.entries import cache_entry, digest_of
from pretrax.data.records import reading

_CLOCK_TICK = 2
"""Seconds within which a file system may give two edits the same time."""


def content_digest(files: list[Path]) -> str:
    """Reads the files only if they have been touched since it last did."""

    def hashed() -> str:
        digests = []
        for path in files:
            with reading(path), path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digest_of(digests)

    stats = []
    for path in files:
        with reading(path):
            stats.append(path.stat())
    if time.time() - max(stat.st_ctime for stat in stats) < _CLOCK_TICK:
        return hashed()
    key = [
        (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path, stat in zip(files, stats, strict=True)
    ]
    entry = cache_entry("digests", key, lambda folder: (folder / "digest").write_text(hashed()))
    return (entry / "digest").read_text()
