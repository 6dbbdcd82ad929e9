"""Replace tag ids by the names that `datasets` stores in a Parquet or Arrow schema."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from pretrax.data import records
from pretrax.data.records import Record


def read_parquet_schema(path: Path) -> Any:
    from pyarrow import parquet

    with xopen(path, "rb", threads=0) as file:
        return parquet.read_schema(file)


def read_arrow_schema(path: Path) -> Any:
    from pyarrow import ipc

    with xopen(path, "rb", threads=0) as file:
        if records.read_head(path).startswith(b"ARROW1"):
            return ipc.open_file(file).schema
        return ipc.open_stream(file).schema


def decode_tag_ids(
    rows: Iterable[Record], path: Path, read_schema: Callable[[Path], Any]
) -> Iterator[Record]:
    """Yield the `rows` of `path`, with names in place of the ids in each list of ClassLabel.

    The entity F1 needs the names. An id without one, such as -1, stays as it is.
    """
    with records.reading(path):
        metadata = read_schema(path).metadata or {}
        features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features")
        tag_names = dict(_find_tag_names(features or {}))
    for where, row in rows:
        for (*outer_names, name), names in tag_names.items():
            struct = row
            for outer_name in outer_names:
                struct = struct.get(outer_name) or {}
            if isinstance(struct.get(name), list):
                struct[name] = [names.get(index, index) for index in struct[name]]
        yield where, row


def _find_tag_names(
    features: dict[str, Any], prefix: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], dict[int, str]]]:
    """Yield the field path of each list of ClassLabel in `features`, with its names by id."""
    for name, feature in features.items():
        match feature:
            case [{"_type": "ClassLabel", "names": names}] | {
                "feature": {"_type": "ClassLabel", "names": names}
            }:
                yield (*prefix, name), dict(enumerate(names))
            case dict() if "_type" not in feature:  # a struct
                yield from _find_tag_names(feature, (*prefix, name))
