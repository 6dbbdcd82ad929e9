"""Where an export or an import is written, and what `--overwrite` may replace there."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from pretrax.errors import PretraxError
from pretrax.files import drafted, write_json

MANIFEST = "pretrax_export.json"
FILES_WITHOUT_MANIFEST = {
    *("README.md", "config.json", "tokenizer.json", "tokenizer_config.json"),
    *("model.safetensors", "heads.safetensors", "forward.stablehlo"),
}
"""The files that Pretrax 0.5.1 and earlier wrote."""
CARD = re.compile(r"# A \w+ exported from Pretrax\n\n## Use\n.*\n## Training\n(.*)", re.DOTALL)


@contextlib.contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Turn a failed write into one message that names `path`, not its temporary draft."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise PretraxError(
            f"Could not write {path}: {cause}. Nothing there was changed. "
            "Check the free space and the permissions, or name another path."
        ) from None


@contextlib.contextmanager
def create_output_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty draft that replaces `directory` only if the block succeeds."""
    with report_write_errors(directory), drafted(directory) as draft:
        yield draft


def write_manifest(directory: Path) -> None:
    """Record the SHA-256 of each file in `directory`, by which a later export recognizes it."""
    digests = {name: _hash_file(directory / name) for name in _list_files(directory)}
    write_json(directory / MANIFEST, {"sha256": digests})


def check_destination(directory: Path, overwrite: bool) -> None:
    """Raise unless `directory` is missing or empty or, with `overwrite`, an unedited export."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise PretraxError(f"{directory} is a file. Name a new or empty directory.")
    if not any(directory.iterdir()):
        return
    if not overwrite:
        raise PretraxError(
            f"{directory} is not empty. Name a new directory, or add --overwrite to replace an "
            "earlier export."
        )
    if obstacle := _find_foreign_content(directory):
        raise PretraxError(f"{directory} was not replaced: {obstacle}. Name a new directory.")


def _find_foreign_content(directory: Path) -> str | None:
    """Describe a file in `directory` that no export wrote, if there is one."""
    digests = _read_manifest(directory)
    if digests is None and not _is_export_without_manifest(directory):
        return "it holds files that are no part of an export, or were edited since"
    expected = FILES_WITHOUT_MANIFEST if digests is None else {MANIFEST, *digests}
    for name in _list_files(directory):
        if name not in expected:
            return f"it holds {name}, which is no part of an export"
    for name, digest in (digests or {}).items():
        if (directory / name).exists() and _hash_file(directory / name) != digest:
            return f"{name} was changed after the export, and the change would be lost"
    return None


def _read_manifest(directory: Path) -> dict[str, str] | None:
    try:
        digests = json.loads((directory / MANIFEST).read_bytes())["sha256"]
        return {name: digests[name] for name in _list_files(directory) if name in digests}
    except FileNotFoundError, ValueError, KeyError, TypeError:
        return None


def _is_export_without_manifest(directory: Path) -> bool:
    """Return whether the model card and the config are as Pretrax 0.5.1 wrote them."""
    try:
        card = CARD.fullmatch((directory / "README.md").read_text(encoding="utf-8"))
        config = json.loads((directory / "config.json").read_bytes())
        if card is None or "objective" not in json.loads(card[1]):
            return False
    except OSError, ValueError:
        return False
    # Transformers adds its version when it saves a model over an export.
    is_stock = "architectures" in config and "transformers_version" not in config
    return is_stock or "pretrax_bundle" in config


def _list_files(directory: Path) -> list[str]:
    """Return the relative paths of the files and symbolic links under `directory`."""
    paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
