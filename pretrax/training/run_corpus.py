"""The corpus of an existing pretraining run, checked against the fingerprints that it stores."""

import json
from contextlib import nullcontext
from pathlib import Path

from pretrax.data.corpus import COPIES_REMOVED, Corpus, prepare
from pretrax.data.decontamination import decontaminate
from pretrax.data.entries import forbid_building
from pretrax.data.formats import resolve_format
from pretrax.data.headers import guess_header
from pretrax.data.listing import list_files
from pretrax.data.parallel import is_table
from pretrax.data.partition import Partition
from pretrax.data.readers import OBJECT_FORMATS
from pretrax.data.selection import Selection
from pretrax.data.settings import DataSettings
from pretrax.errors import PretraxError
from pretrax.files import as_written, write_json
from pretrax.training.run_folder import RunFolder

FORMAT_1_READING = {"include_split_files": True, "format": "text"}
"""How a run that stores neither setting read its text. A new run does not inherit them."""
FINGERPRINT_FILE = "training_text.json"
MAX_UNCACHED_BYTES = 100 * 10**6
"""A larger corpus is read for an overlap only if it is in the cache."""


def read_data_settings(run: RunFolder, part: str = "train") -> DataSettings:
    """Return the settings with which `run` read the files of `part`."""
    stored = run.read()[0]["data"]
    settings = DataSettings.parse("data", FORMAT_1_READING | stored)
    if "header" in stored or settings.parallel is not True:
        return settings
    return settings.replace(header=_infer_format_1_header(settings, part))


def prepare_run_corpus(run: RunFolder) -> Corpus:
    """Return the corpus of a pretraining `run`. Refuse it if its training text has changed."""
    fingerprints = run.read()[1].text
    corpus = prepare(read_data_settings(run), run.tokenizer(), COPIES_REMOVED in fingerprints)
    if corpus.get_fingerprints()["data.train"] != fingerprints["data.train"]:
        raise PretraxError(
            "data.train has changed since this run, so the part held out now may have been "
            "trained on. Put the text back."
        )
    return corpus


def write_text_fingerprint(directory: Path, partition: Partition) -> None:
    write_json(directory / FINGERPRINT_FILE, {"fingerprint": partition.fingerprint_mixture()})


def select_training_text(run: RunFolder) -> tuple[Selection, ...]:
    """Return the training text of `run`. Tokenize it only if its files' fingerprint differs.

    Raise `CacheMissError` if it exceeds `MAX_UNCACHED_BYTES` and is not in the cache.
    """
    settings = read_data_settings(run)
    _check_downloaded(settings)
    partition = Partition.find(settings)
    paths = {each.path for split in partition.splits for each in split.source.inputs}
    is_large = sum(path.stat().st_size for path in paths) > MAX_UNCACHED_BYTES
    with forbid_building() if is_large else nullcontext():
        if COPIES_REMOVED in run.read()[1].text:
            partition, _ = decontaminate(partition, remove_copies=True)
        if partition.fingerprint_mixture() != _read_text_fingerprint(run):
            # A recompressed file has other bytes but the same tokens.
            partition = prepare_run_corpus(run).partition
        for split in partition.mixture:
            split.survey.load()
    return partition.select("train")


def _read_text_fingerprint(run: RunFolder) -> str | None:
    file = run.path / FINGERPRINT_FILE
    if not file.exists():
        return None
    with as_written(file):
        return json.loads(file.read_bytes())["fingerprint"]


def _list_source_names(settings: DataSettings, part: str) -> list[str]:
    sources = [getattr(settings, part)]
    if part == "train":
        sources = [names for names, _ in settings.mixture()]
    names: list[str] = []
    for source in filter(None, sources):
        names += [source] if isinstance(source, str) else source
    return names


def _check_downloaded(settings: DataSettings) -> None:
    for part in ("train", "valid", "test"):
        for name in _list_source_names(settings, part):
            if name.startswith("tfds:"):
                from pretrax.data import tfds

                if not tfds.is_prepared(name.removeprefix("tfds:")):
                    raise PretraxError(f"{name} is not prepared under TFDS_DATA_DIR.")


def _infer_format_1_header(settings: DataSettings, part: str) -> bool | None:
    """Return whether format 1 read a header in the tables of `part`, or None if they differ."""
    has_headers = set()
    for name in _list_source_names(settings, part):
        for path in list_files(name, part, settings).files:
            if resolve_format(path, settings) in OBJECT_FORMATS or not is_table(path, settings):
                continue
            if header := guess_header(path, settings.encoding):
                has_headers.add(header.names[0] != "#1")
    return has_headers.pop() if len(has_headers) == 1 else None
