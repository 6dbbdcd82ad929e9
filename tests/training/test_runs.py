"""Whole runs, through the Python API."""

import contextlib
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import OBJECTIVES, logged, losses_of, slow, train
from tensorboardX.proto.event_pb2 import Event

import pretrax
from pretrax import PretraxError
from pretrax.training.logs import MetricsLog
from pretrax.training.run_folder import RunFolder

EXAMPLE = Path(__file__).parents[2] / "examples" / "shuffled_tokens.py"
LEARNING = {"train__steps": 60, "train__valid_every": 30, "train__log_every": 20}


NAMES = [*OBJECTIVES, "prefix_lm", "span_corruption", "diffusion", "mixture"]


@pytest.mark.parametrize("objective", [*NAMES, str(EXAMPLE)], ids=[*NAMES, "example"])
def test_every_objective_learns_on_modern_by_its_name_alone(tmp_path, corpus, objective):
    result = train(tmp_path, corpus, objective__name=objective, **LEARNING)
    records = logged(tmp_path)
    assert [record["step"] for record in records] == [1, 20, 30, 40, 60]
    assert result["valid_loss"] == records[-1]["valid_loss"] < 0.75 * records[0]["loss"]
    assert result == json.loads((tmp_path / "result.json").read_text())
    classes = 1 if objective == "rtd" else pretrax.load(tmp_path).tokenizer.get_vocab_size()
    ids = [[7, 8, 9], [9, 8, 7]]
    written = ids if objective == "span_corruption" else None
    assert pretrax.load(tmp_path).logits(ids, decoder_ids=written).shape == (2, 3, classes)


def test_the_example_objective_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 60


@pytest.mark.parametrize("task", [slow("nsp"), "sop"])
def test_sentence_tasks_are_learned(tmp_path, corpus, task):
    """Each document keeps to one topic, and its sentences count up."""
    rng, topics = random.Random(0), ("cat", "ship", "song", "rain")

    def write(name, documents):
        texts = (
            " ".join(f"{stage} {topic} {topic}." for stage in ("First", "Then", "Last"))
            for topic in rng.choices(topics, k=documents)
        )
        (tmp_path / name).write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
        return str(tmp_path / name)

    result = train(
        tmp_path / "run",
        corpus | {"data.train": write("train.jsonl", 200), "data.valid": write("valid.jsonl", 300)},
        "bert",
        objective__sentence_task=task,
        data__length=20,
        model__width=32,
        model__layers=2,
        model__dropout=0.0,
        model__init_std=0.1,
        model__local_init=False,
        optimizer__lr=3e-3,
        train__batch_size=16,
        train__steps=300,
    )
    assert result["valid_not_next_share"] == pytest.approx(0.5, abs=0.1)
    # One unrelated sentence in four has the same topic, so NSP cannot be perfect.
    assert result["valid_sentence_accuracy"] > {"nsp": 0.85, "sop": 0.98}[task]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, corpus, train__steps=150, optimizer__lr=0.02, train__log_every=50)
    return folder


def test_tensorboard_gets_the_logged_losses(finished):
    [file] = (finished / "tensorboard").iterdir()
    data, scalars = file.read_bytes(), []
    while data:  # a record is its length, a checksum, an event and a checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        scalars += [
            (event.step, v.simple_value) for v in event.summary.value if v.tag == "train/loss"
        ]
    np.testing.assert_allclose(scalars, losses_of(finished), rtol=1e-6)


def test_a_moved_run_gives_the_logits_that_its_validation_saw(tmp_path, finished, corpus):
    model = pretrax.load(shutil.copytree(finished, tmp_path / "moved"))
    texts = [
        json.loads(line)["text"] for line in Path(corpus["data.valid"]).read_text().splitlines()
    ]
    stream = [
        i
        for text in texts
        for i in (*model.tokenizer.encode(text, add_special_tokens=False).ids, 5)
    ]
    rows = -(-(len(stream) - 1) // 16)
    logits = np.asarray(model.logits(np.resize(stream, (rows, 16))), np.float64).reshape(
        rows * 16, -1
    )
    logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    expected = -logs[np.arange(len(stream) - 1), stream[1:]].mean()
    assert logged(finished)[-1]["valid_loss"] == pytest.approx(expected, rel=1e-5)


def test_greedy_generation_follows_the_logits_and_sampling_its_seed(finished):
    model = pretrax.load(finished)
    ids = model.tokenizer.encode("The cat", add_special_tokens=False).ids
    for _ in range(2):
        ids.append(int(model.logits([ids])[0, -1].argmax()))
    assert model.generate("The cat", tokens=2, temperature=0) == model.tokenizer.decode(ids)
    samples = [model.generate("The cat", tokens=30, seed=seed) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.parametrize("ids", [[[10**6]], [[-1]], [7, 8], [[0.5]], [[]]])
def test_bad_ids_are_refused(finished, ids):
    with pytest.raises(PretraxError, match=r"[Ii]ds"):
        pretrax.load(finished).logits(ids)


def test_validation_and_microbatches_leave_losses_and_rates_alone(tmp_path, corpus):
    shared = {"objective__name": "memory_lm", "optimizer__warmup": 2, "optimizer__decay_start": 0}
    for name, settings in {
        "a": {},
        "b": {"train__valid_every": 2},
        "c": {"train__microbatches": 4},
    }.items():
        train(tmp_path / name, corpus, **shared, **settings)
        rates = [record["lr"] / 0.01 for record in logged(tmp_path / name)]
        assert rates == pytest.approx([0, 0.5, 1, 0.75, 0.5, 0.25])
    assert losses_of(tmp_path / "b") == losses_of(tmp_path / "a")
    np.testing.assert_allclose(losses_of(tmp_path / "c"), losses_of(tmp_path / "a"), rtol=1e-5)


def test_a_full_disk_under_tensorboard_raises_instead_of_blocking(tmp_path):
    log = MetricsLog(RunFolder(tmp_path), step=0)
    with Path("/dev/full").open("wb", buffering=0) as full_device:
        os.dup2(full_device.fileno(), log.events._py_recordio_writer._writer.fileno())
    with pytest.raises(OSError, match="No space left"), contextlib.closing(log):
        log.write({"step": 1, "loss": 1.0})
