"""Checkpoints: asynchronous, atomic, checked on reading, and free of any device layout."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from etils import epath
from etils.epath import gpath
from jaxtyping import Array

from pretrax.errors import Diverged, PretraxError
from pretrax.files import absolute, in_bucket
from pretrax.terminal import console
from pretrax.training import hosts

COMMITTED = "commit_success.txt"
"""In a bucket, Orbax ends a save with this file, not with a rename."""
Parts = Mapping[str, Any]
"""Trees of arrays, by the name of the subfolder that holds each."""


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _flat(parts: Parts) -> dict[str, dict[str, Any]]:
    """Arrays by dotted name, so that no class of a library is part of the format."""
    named = {
        part: {_name(path) or part: x for path, x in jax.tree.leaves_with_path(tree) if x.size}
        for part, tree in parts.items()
    }
    return {part: arrays for part, arrays in named.items() if arrays}


def _inspect(arrays: dict[str, Array]) -> tuple[int, bool]:
    """A checksum that no sharding changes, and whether every number is finite."""
    one_cpu = jax.default_backend() == "cpu" and jax.process_count() == 1
    parts = [
        # NumPy compiles nothing, and on a CPU copies nothing.
        _sum_of_bits(np.asarray(x), np)
        if one_cpu or isinstance(x, np.ndarray)
        else _on_device(x, jnp)
        for x in arrays.values()
    ]
    return sum(int(bits) for bits, _ in parts) % 2**32, all(finite for _, finite in parts)


def _sum_of_bits(x: Any, xp: ModuleType) -> tuple[Any, Any]:
    return x.view(f"uint{8 * x.dtype.itemsize}").sum(dtype="uint32"), xp.isfinite(x).all()


_on_device = jax.jit(_sum_of_bits, static_argnums=1)


def _is_not_orbax_traceback(record: logging.LogRecord) -> bool:
    """Filter out what each of Orbax's threads logs of a failed save, which `wait` raises once."""
    return record.levelno < logging.ERROR or "/orbax/" not in record.pathname


class _LiteralPath(gpath.PosixGPath):
    """etils reads a directory's own name as a pattern, so Orbax would save nothing in `run[1]`."""

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(type(self), Path(self).glob(pattern))


def _create_context(directory: Path) -> ocp.Context:
    context = ocp.Context()
    if not in_bucket(directory):
        context.file_options.path_class = _LiteralPath
    return context


def _is_committed(checkpoint: Path) -> bool:
    return not in_bucket(checkpoint) or (checkpoint / COMMITTED).exists()


class Checkpoints:
    """`folder/N` holds the state after N steps. It appears whole or not at all."""

    def __init__(self, folder: Path, keep: int = 2) -> None:
        self.folder, self.keep = absolute(folder), keep
        self._damaged: set[int] = set()
        self._saving: Future | None = None

    def steps(self) -> list[int]:
        found = (int(path.name) for path in self._numbered() if _is_committed(path))
        return sorted(step for step in found if step not in self._damaged)

    def _numbered(self) -> list[Path]:
        return [path for path in self.folder.glob("*") if path.name.isdecimal()]

    def save(self, step: int, parts: Parts, progress: dict[str, Any], best: int | None) -> None:
        """Returns once the arrays are copied. On success, only the latest and best are kept."""
        self.wait()
        hosts.wait_for_all("pruned")  # or the leader might clear away what the others now write
        flat, checksums = _flat(parts), {}
        for part, arrays in flat.items():
            checksum, finite = _inspect(arrays)
            if not finite:
                raise Diverged(
                    f"Step {step} left non-finite {part}, which were not saved. "
                    "Lower optimizer.lr, in a new run folder."
                )
            checksums[part] = checksum
        path = self.folder / str(step)
        if step in self._damaged:
            if hosts.is_leader():
                aside = len(list(self.folder.glob(f"{step}.damaged*"))) + 1
                path.rename(self.folder / f"{step}.damaged-{aside}")
            self._damaged.remove(step)
        logging.getLogger("absl").addFilter(_is_not_orbax_traceback)
        notes = {"progress": progress, "checksums": checksums}
        try:
            with _create_context(path):
                response = ocp.save_checkpointables_async(path, flat | {"notes": notes})
        except Exception as error:
            raise self._failure(step, error) from error

        def finish() -> None:
            try:
                response.result()
            except Exception as error:
                raise self._failure(step, error) from error
            self.prune(best)

        with_thread = ThreadPoolExecutor(max_workers=1)
        self._saving = with_thread.submit(finish)
        with_thread.shutdown(wait=False)

    def _failure(self, step: int, error: Exception) -> PretraxError:
        return PretraxError(
            f"Could not save step {step} in {self.folder}: {_first_line(error)}. Earlier "
            "checkpoints are intact. Check the disk's free space, then run the same command."
        )

    def prune(self, best: int | None) -> None:
        """Also clears what a killed process left half written or half deleted."""
        if not hosts.is_leader():
            return
        for step in self.steps()[: -self.keep]:
            if step != best and in_bucket(self.folder):
                (self.folder / str(step) / COMMITTED).unlink()
            elif step != best:
                (self.folder / str(step)).rename(self.folder / f"{step}.deleting")
        left = [path for path in self._numbered() if not _is_committed(path)]
        for path in (
            *left,
            *self.folder.glob("*.deleting"),
            *self.folder.glob("*.orbax-checkpoint-tmp*"),
        ):
            epath.Path(path).rmtree()

    def wait(self, block: bool = True) -> None:
        """Raises the error of the last save, if it had one."""
        if self._saving and (block or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def restore(self, like: Parts, step: int | None = None) -> tuple[Parts, dict[str, Any]] | None:
        """The latest sound checkpoint, or else `step`, placed as the abstract arrays in `like` say.

        None if nothing has been saved yet.
        """
        for candidate in reversed(self.steps()) if step is None else [step]:
            path, read = self.folder / str(candidate), None
            try:
                read = self._read(candidate, like)
            except Exception as error:
                if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                    raise PretraxError(
                        f"Out of memory while reading {path}. Use larger or more devices; "
                        "to train, put more of them along mesh.fsdp."
                    ) from None
                console.print(f"Cannot read {path}, and left it in place: {_first_line(error)}")
            hosts.require_same(f"whether {path} can be read", read is None, "Start them again.")
            if read is not None:
                return read
            self._damaged.add(candidate)
        if self._damaged:
            raise PretraxError(
                f"No checkpoint in {self.folder} can be read. Restore one from a copy, "
                "or train again in a new run folder."
            )
        return None

    def fingerprint_weights(self) -> str | None:
        """Return the step and the checksum of the latest weights, or None without a checkpoint."""
        for step in reversed(self.steps()):
            with contextlib.suppress(Exception):  # `restore` reports a damaged checkpoint
                notes = self._load(step, {})["notes"]
                return f"step {step}, checksum {notes['checksums']['weights']}"
        return None

    def _load(self, step: int, like: Parts) -> dict[str, Any]:
        with _create_context(self.folder):
            return ocp.load_checkpointables(self.folder / str(step), _flat(like) | {"notes": None})

    def _read(self, step: int, like: Parts) -> tuple[Parts, dict[str, Any]]:
        flat = self._load(step, like)
        notes = flat.pop("notes")
        for part, arrays in flat.items():
            if _inspect(arrays)[0] != notes["checksums"][part]:
                raise ValueError(f"the checksum of its {part} is wrong")

        def fill(part: str, tree: Any) -> Any:
            return jax.tree.map_with_path(
                lambda path, x: (
                    flat[part][_name(path) or part]
                    if x.size
                    else jnp.zeros(x.shape, x.dtype, device=x.sharding)
                ),
                tree,
            )

        return {part: fill(part, tree) for part, tree in like.items()}, notes["progress"]


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")
