"""TensorFlow Datasets, without TensorFlow.

TFDS finds a set, prepares it and says which records of which shards make up a split. The shards are
read here, because without TensorFlow it cannot read TFRecord and ignores slices of Parquet.
"""

import contextlib
import importlib
import itertools
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import read_only_builder, registered, visibility
from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

from pretrax.data import columnar, records
from pretrax.data.listing import print_once
from pretrax.data.records import Fragment
from pretrax.data.settings import DataSettings
from pretrax.data.tfds_gfile import substitute_tensorflow
from pretrax.data.tfds_requirements import check_requirements
from pretrax.errors import PretraxError, suggest
from pretrax.terminal import console

_SPLIT_NAMES = {"train": ("train",), "valid": ("validation", "valid", "dev"), "test": ("test",)}
# Older sets join the catalogue only once their package is imported.
_TEXT_PACKAGES = ("text", "translate", "summarization", "question_answering")


@dataclass(frozen=True)
class Shard:
    """The records that a split takes from one file."""

    path: Path
    file_format: str
    rows: range
    feature: str

    def key(self) -> object:
        return [self.file_format, self.rows.start, self.rows.stop, self.feature]

    def read(self, settings: DataSettings, skipped: Counter[str]) -> Iterator[Fragment]:
        with records.reading(self.path):
            examples = _READERS[self.file_format](self.path)
            wanted = itertools.islice(examples, self.rows.start, self.rows.stop)
            for row in self.rows:
                if (example := next(wanted, None)) is None:
                    raise EOFError(f"it ends before record {row + 1}")
                values = Example.FromString(example).features.feature[self.feature].bytes_list.value
                where = f"{self.path}, record {row + 1}"
                yield records.document(values[0] if values else None, where, skipped)


def shards(name: str, part: str, field: str) -> list[Shard]:
    """For `name` as NAME[/CONFIG][:VERSION][@SPLIT], or with a prepared set's folder for NAME."""
    dataset, _, split = name.partition("@")
    try:
        # TFDS prints its progress to stdout, which is for results.
        with substitute_tensorflow(), contextlib.redirect_stdout(sys.stderr):
            builder = _builder(dataset)
            feature = _text_feature(builder.info, field, f"tfds:{dataset}")
            if not isinstance(builder, read_only_builder.ReadOnlyBuilder):
                _prepare_dataset(builder, dataset)
    except PretraxError:
        raise
    except Exception as error:  # a builder runs its own code, which may fail in any way
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise PretraxError(
            f"TFDS cannot provide {dataset}: {reason}. "
            "If it cannot be built here, prepare it elsewhere with `tfds build`, and set "
            "TFDS_DATA_DIR to where it is."
        ) from error
    info = builder.info
    usual = _SPLIT_NAMES[part]
    split = split or next((name for name in usual if name in info.splits), usual[0])
    try:
        instructions = info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        raise PretraxError(
            f"tfds:{dataset} has no split {split!r}. Its splits are {', '.join(info.splits)}; "
            f"name one, or a slice of one, as in tfds:{dataset}@{next(iter(info.splits))}[:10%]."
        ) from error
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in _READERS:
        raise PretraxError(f"tfds:{dataset} is stored as {file_format}. Use {', '.join(_READERS)}.")
    return [
        Shard(Path(each.filename), file_format, range(each.skip, each.skip + each.take), feature)
        for each in instructions
    ]


def is_prepared(name: str) -> bool:
    """Return whether the dataset of `name`, as `shards` takes it, can be read from disk."""
    with substitute_tensorflow(), contextlib.redirect_stdout(sys.stderr):
        return _find_prepared_builder(name.partition("@")[0]) is not None


def _find_prepared_builder(dataset: str) -> Any:
    """Return the builder of `dataset` if it is on disk, or else None."""
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])  # the others ask a server
    folder = Path(dataset).expanduser()
    if (folder / "dataset_info.json").is_file():
        return tfds.builder_from_directory(folder)
    if dataset.startswith(("/", ".", "~")):
        raise PretraxError(f"{folder} has no dataset_info.json. Name the folder that holds it.")
    data_dir = os.environ.get("TFDS_DATA_DIR")  # TFDS reads it only when first imported
    name, options = tfds.core.naming.parse_builder_name_kwargs(dataset, data_dir=data_dir)
    try:
        return read_only_builder.builder_from_files(str(name), **options)
    except registered.DatasetNotFoundError:
        return None


def _builder(dataset: str) -> Any:
    """What is on disk comes first: only a catalogue set that is not there is downloaded."""
    if (builder := _find_prepared_builder(dataset)) is not None:
        return builder
    data_dir = os.environ.get("TFDS_DATA_DIR")
    name, _ = tfds.core.naming.parse_builder_name_kwargs(dataset)
    for package in _TEXT_PACKAGES:
        importlib.import_module(f"tensorflow_datasets.{package}")
    if str(name) not in (catalogue := registered.list_imported_builders()):
        near = suggest(str(name), catalogue)
        raise PretraxError(
            f"tfds:{dataset} is neither in the catalogue nor prepared under TFDS_DATA_DIR. "
            + (near if near.endswith("?") else "Set that variable, or give tfds:FOLDER.")
        )
    return tfds.builder(dataset, data_dir=data_dir, file_format="array_record")


def _prepare_dataset(builder: Any, dataset: str) -> None:
    check_requirements(builder, dataset)
    console.print(f"Downloading and preparing tfds:{dataset} in {builder.data_dir}")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )


def _text_feature(info: Any, field: str, where: str) -> str:
    tensors = tfds.core.utils.flatten_nest_dict(info.features.get_tensor_info())
    texts = [
        name
        for name, tensor in tensors.items()
        if tensor.shape == () and np.dtype(tensor.np_dtype).kind in "OSU"
    ]
    is_default = field == DataSettings().field
    if is_default and not any(records.is_field(field, name) for name in texts):
        # A set without a feature of that name may declare its input, or have only one text.
        declared = [name for name in texts if name == (info.supervised_keys or [None])[0]]
        is_all_scalars = all(tensor.shape == () for tensor in tensors.values())
        candidates = declared or texts
        if len(candidates) == 1 and is_all_scalars:
            print_once(f"{where}: reading its feature {candidates[0]!r}. See data.field.")
            return candidates[0]
    return records.find_field(field, sorted(texts), where)


def _tfrecord(path: Path) -> Iterator[bytes]:
    """Each record is its length (8 bytes), a checksum (4), the data and another checksum (4)."""
    with path.open("rb") as file:
        while frame := file.read(12):
            yield file.read(int.from_bytes(frame[:8], "little"))
            file.read(4)


def _array_record(path: Path) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(path))
    try:
        for _ in range(reader.num_records()):
            yield reader.read()
    finally:
        reader.close()


_READERS: dict[str, Callable[[Path], Iterator[bytes]]] = {
    "tfrecord": _tfrecord,
    "array_record": _array_record,
    "parquet": lambda path: (row["data"] for _, row in columnar.parquet_records(path)),
}
