"""Decides whether code that a run directory holds or names may execute.

Training records the digest of its code outside the run directory, where the author of a run
directory cannot write. It is not in the cache, which users delete and share.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

if TYPE_CHECKING:
    from pretrax.user_code.snapshot import Snapshot

_allow_any_code = ContextVar("allow_any_code", default=False)
_unrecorded_digests: set[str] = set()
"""Of code that this process trained with, where the state directory is read-only."""


@contextlib.contextmanager
def allow_stored_code(trust_code: bool) -> Iterator[None]:
    """Trust the code of any run that is opened inside this context, if `trust_code` is true."""
    token = _allow_any_code.set(trust_code or _allow_any_code.get())
    try:
        yield
    finally:
        _allow_any_code.reset(token)


def is_any_code_allowed() -> bool:
    return _allow_any_code.get()


def record_trust(snapshot: Snapshot) -> None:
    """Remember that this user chose to train with `snapshot`."""
    record_file = _get_record_file(snapshot)
    try:
        record_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        record_file.touch()
    except OSError:
        _unrecorded_digests.add(snapshot.digest)


def is_trusted(snapshot: Snapshot) -> bool:
    if is_any_code_allowed() or snapshot.digest in _unrecorded_digests:
        return True
    return _get_record_file(snapshot).exists()


def _get_record_file(snapshot: Snapshot) -> Path:
    return platformdirs.user_state_path("pretrax") / "trusted-code" / snapshot.digest
