"""Where Pretrax keeps what it can rebuild: tokenizers, token stores and compiled steps."""

import os
from pathlib import Path

import platformdirs

from pretrax.errors import PretraxError


def cache_folder(purpose: str) -> Path:
    root = os.environ.get("PRETRAX_CACHE") or platformdirs.user_cache_dir("pretrax")
    folder = Path(root).expanduser() / purpose
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PretraxError(
            f"Cannot create the cache folder {folder}: {error.strerror}. "
            "Set PRETRAX_CACHE to a folder that you can write to."
        ) from error
    return folder
