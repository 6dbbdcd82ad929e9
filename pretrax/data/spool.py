"""Turns a Python iterable into a file, so that it can be read again and named in a config."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Mapping, Set
from pathlib import Path

from pretrax.cache import cache_folder
from pretrax.data.entries import writing_to
from pretrax.errors import PretraxError

SPOOL_SUFFIX = ".texts"


def texts(documents: Iterable[str]) -> str:
    """Saves strings, one a document, and returns a path to use as a source.

    The path depends only on the strings, so a script that is run again resumes its run.
    """
    if isinstance(documents, str | bytes | Mapping | Set):
        raise PretraxError(
            f"Texts cannot come as a {type(documents).__name__}. "
            "Give a list or a generator of strings, one for each document."
        )
    folder, digest = cache_folder("texts"), hashlib.sha256()
    with writing_to(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "draft")
        with draft.open("wb") as file:
            for index, text in enumerate(documents):
                if not isinstance(text, str):
                    raise PretraxError(
                        f"Item {index} of the texts is a {type(text).__name__}, not a string. "
                        "From records, pick the text: (row['text'] for row in rows)."
                    )
                line = json.dumps({"text": text}).encode() + b"\n"
                digest.update(line)
                file.write(line)
        return str(draft.replace(folder / f"{digest.hexdigest()[:32]}{SPOOL_SUFFIX}"))
