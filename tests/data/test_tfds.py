import json
import socket
import struct
import sys

import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader
from corpus_tools import BYTES, documents, read

from pretrax.data.corpus import prepare
from pretrax.data.settings import DataSettings
from pretrax.errors import PretraxError

tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
SIZES = {"train": 20, "validation": 4}


def lines(split):
    return [f"Строка {number} of {split}." for number in range(SIZES[split])]


class PretraxLines(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        text = tfds.features.Text
        features = {
            "text": text(),
            "meta": {"split": text()},
            "words": tfds.features.Sequence(text()),
            "label": tfds.features.ClassLabel(num_classes=2),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in SIZES}

    def _generate_examples(self, split):
        for key, line in enumerate(lines(split)):
            yield key, {"text": line, "meta": {"split": split}, "words": line.split(), "label": 0}


def build(data_dir, file_format):
    builder = PretraxLines(data_dir=data_dir, file_format=file_format.replace("tf", "array_"))
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    builder.download_and_prepare(download_config=config)
    folder = data_dir / "pretrax_lines" / "1.0.0"
    if file_format == "tfrecord":  # only TensorFlow writes it, so frame the same records here
        for shard in folder.glob("*.array_record-*"):
            examples = ArrayRecordReader(str(shard)).read_all()
            frames = (struct.pack(f"<Q4x{len(data)}s4x", len(data), data) for data in examples)
            shard.with_name(shard.name.replace("array_", "tf")).write_bytes(b"".join(frames))
            shard.unlink()
        info = folder / "dataset_info.json"
        info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    return folder


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *args, **_: pytest.fail(f"Reached for {args}"))


@pytest.mark.parametrize("file_format", ["array_record", "parquet", "tfrecord"])
def test_a_prepared_set_is_read_with_its_slices(tmp_path, file_format):
    folder, train = build(tmp_path, file_format), lines("train")
    assert read("tfds:pretrax_lines@train") == train
    assert read("tfds:pretrax_lines:1.0.0@train[2:16]") == train[2:16]
    assert read(f"tfds:{folder}@train[75%:]+validation[:1]") == train[15:] + lines("validation")[:1]
    assert read("tfds:pretrax_lines@train[:2]", field="meta/split") == ["train", "train"]
    assert "tensorflow" not in sys.modules

    shard = sorted(folder.glob("*-train.*"))[-1]
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 8])
    with pytest.raises(PretraxError, match=f"Cannot read .*{shard.name}"):
        read("tfds:pretrax_lines@train")


def test_a_set_in_the_catalogue_is_prepared_and_each_part_takes_its_split():
    corpus = prepare(DataSettings(train="tfds:pretrax_lines", valid="tfds:pretrax_lines"), BYTES)
    assert documents(corpus.train[0][0]) == lines("train")
    assert documents(corpus.valid) == lines("validation")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "tfds:pretrax_line"}, "Did you mean pretrax_lines"),
        ({"train": "tfds:gleu"}, "Did you mean glue"),
        ({"train": "tfds:./nowhere"}, r"has no dataset_info\.json"),
        ({"train": "tfds:pretrax_lines@dev"}, "Its splits are train, validation"),
        ({"train": "tfds:pretrax_lines@train[1:2:3]"}, "has no split"),
        ({"train": "tfds:pretrax_lines@train[:0]"}, "holds no text|has no split"),
        ({"field": "words"}, "has no field 'words'.* 'meta/split', 'text'\\.$"),
        ({"valid": "tfds:pretrax_lines@train[-2:]"}, "share text"),
    ],
)
def test_mistakes_are_named(tmp_path, settings, message):
    build(tmp_path, "array_record")
    with pytest.raises(PretraxError, match=message):
        prepare(DataSettings(**{"train": "tfds:pretrax_lines"} | settings), BYTES)
