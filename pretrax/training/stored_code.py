"""The copy of a user's objective in a run directory, and the checks before it executes."""

import contextlib
import copy
import hashlib
import importlib.machinery
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrax.cache import cache_folder
from pretrax.data.digests import content_digest
from pretrax.data.entries import digest_of
from pretrax.errors import PretraxError, UntrustedCode
from pretrax.files import as_written, in_bucket, write_bytes
from pretrax.training.stored_paths import (
    Groups,
    is_file_name,
    list_user_entries,
    make_absolute,
    map_objective_settings,
)
from pretrax.user_code.snapshot import Snapshot, normalize_source, read_snapshot
from pretrax.user_code.trust import is_trusted

if TYPE_CHECKING:
    from pretrax.training.run_folder import Resolved, RunFolder


def fingerprint_code(snapshots: Sequence[Snapshot], dependencies: bool = True) -> str | None:
    """Return a hash of `snapshots` that ignores comments and formatting, or None without any."""
    if not snapshots:
        return None
    files = [snapshot.entry for snapshot in snapshots]
    if dependencies:
        files += [file for snapshot in snapshots for file in snapshot.dependencies]
    return hashlib.sha256("\n".join(map(normalize_source, files)).encode()).hexdigest()


def fingerprint_setting_files(groups: Groups) -> dict[str, str]:
    """Return the hash of each file that a setting of a user's objective names, by its path."""
    fingerprints = {}

    def record_file(value: str) -> str:
        if is_file_name(value):
            fingerprints[make_absolute(value)] = content_digest([Path(value).expanduser()])
        return value

    map_objective_settings(groups, record_file)
    return fingerprints


def check_setting_files(folder: RunFolder, groups: Groups, resolved: Resolved) -> None:
    """Refuse a file that the objective would read in place of the one that it was trained with."""
    expected = resolved.setting_files.values()
    for path, digest in fingerprint_setting_files(groups).items() if expected else ():
        if digest not in expected:
            raise PretraxError(
                f"{path} is not the file that the objective of {folder.path} was trained with. "
                "Restore the original."
            )


def write_snapshot(parent_directory: Path, snapshot: Snapshot) -> Path:
    """Copy `snapshot` below `parent_directory`, and return the path at which to execute it."""
    directory = _get_copy_directory(parent_directory, snapshot.digest)
    for file in snapshot.files:
        path = directory / file.name.replace("../", "_parent/")
        if not path.exists() or path.read_bytes() != file.content:
            write_bytes(path, file.content)
    return directory / snapshot.entry.name if snapshot.is_relocatable else snapshot.entry.path


def _get_copy_directory(parent_directory: Path, digest: str) -> Path:
    return parent_directory / "code" / digest[:12]


def list_code_paths(groups: Groups) -> list[str]:
    return [str(entry["name"]) for entry in list_user_entries(groups)]


def replace_code_paths(groups: Groups, paths: Sequence[str | Path]) -> Groups:
    """Return a copy of `groups` that names `paths` as its user's files."""
    groups = copy.deepcopy(groups)
    for entry, path in zip(list_user_entries(groups), paths, strict=True):
        entry["name"] = str(path)
    return groups


def locate_code(folder: RunFolder, groups: Groups, resolved: Resolved) -> Groups:
    """Return a run's `groups` with the paths of its verified and trusted code.

    Parsing settings executes the files that they name, so stored settings pass through here first.
    """
    with as_written(folder.config_file):
        paths = list_code_paths(groups)
        if not paths:
            return groups
        if resolved.code and resolved.is_code_relocatable:
            copies = zip(paths, resolved.code, strict=True)
            snapshots = [_read_copy(folder, Path(path).name, digest) for path, digest in copies]
        else:
            snapshots = _read_originals(folder, paths, resolved)
    for snapshot in snapshots:
        if not is_trusted(snapshot):
            raise UntrustedCode(
                f"Opening {folder.path} would execute {snapshot.entry.path}, and there is no "
                "record that you trained with that code here. Read it and, if you trust it, add "
                "--trust-code (in Python, trust_code=True)."
            )
    check_setting_files(folder, groups, resolved)
    return replace_code_paths(groups, [snapshot.entry.path for snapshot in snapshots])


def _read_copy(folder: RunFolder, entry_name: str, digest: str) -> Snapshot:
    directory = _get_copy_directory(folder.path, digest)
    local_directory = directory
    if in_bucket(directory):
        local_directory = cache_folder("code") / digest_of(str(directory))
        _download_directory(directory, local_directory)
    if (local_directory / entry_name).is_file():
        snapshot = read_snapshot(local_directory / entry_name)
        suffixes = tuple(importlib.machinery.all_suffixes())
        modules = {
            path.relative_to(local_directory).as_posix()
            for path in local_directory.rglob("*", recurse_symlinks=True)
            if path.name.endswith(suffixes) and path.parent.name != "__pycache__"
        }
        if snapshot.digest == digest and modules <= {file.name for file in snapshot.files}:
            return snapshot
    raise PretraxError(
        f"{directory / entry_name} or a file beside it is not the code that this run was trained "
        "with, so it was not executed, even with --trust-code. Restore the original."
    )


def _download_directory(source: Path, destination: Path) -> None:
    for path in source.glob("*"):
        if path.is_dir():
            _download_directory(path, destination / path.name)
        else:
            write_bytes(destination / path.name, path.read_bytes())


def _read_originals(folder: RunFolder, paths: list[str], resolved: Resolved) -> list[Snapshot]:
    """Read the files that a run names, if it is of format 1 or its copy is not relocatable."""
    for path in paths:
        if not Path(path).is_file():
            raise PretraxError(f"{folder.path} was trained with {path}. Restore that file.")
    snapshots = [read_snapshot(path) for path in paths]
    if fingerprint_code(snapshots, dependencies=bool(resolved.code)) == resolved.objective_sha256:
        return snapshots
    raise PretraxError(
        f"{' or '.join(paths)} is not the code that {folder.path} was trained with, so it was not "
        "executed, even with --trust-code. Restore the original."
    )


def fingerprint_stored_code(groups: Groups, resolved: Resolved) -> list[Any]:
    """Return what identifies a run's code and the files that it reads. Nothing is executed.

    Format 1 stores only the entry files' hash, so its dependencies are taken as they are now.
    """
    fingerprint = resolved.objective_sha256
    setting_files = resolved.setting_files
    if fingerprint and not resolved.code:
        setting_files = fingerprint_setting_files(groups)
        with contextlib.suppress(PretraxError):
            snapshots = [read_snapshot(path) for path in list_code_paths(groups)]
            if fingerprint_code(snapshots, dependencies=False) == fingerprint:
                fingerprint = fingerprint_code(snapshots)
    return [fingerprint, sorted(setting_files.values())]
