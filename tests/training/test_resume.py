import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest
from support import assert_trees_close, logged, losses_of, train, write_stories

import pretrax
from pretrax import PretraxError
from pretrax.training.inputs import Inputs
from pretrax.training.loop import Loop
from pretrax.training.run_folder import RunFolder
from pretrax.training.session import Session

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def settings(corpus):
    """Dropout, corruption and carried memory: all that a resumed run could get wrong."""
    return corpus | {
        "objective.name": "plm",
        "objective.memory": 8,
        "model.dropout": 0.5,
        "train.steps": 12,
        "train.checkpoint_every": 4,
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, settings):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, settings)
    return folder


@pytest.fixture
def run(tmp_path, unbroken):
    return Path(shutil.copytree(unbroken, tmp_path / "run"))


def contents(folder):
    return {p: (p.stat().st_mtime_ns, p.read_bytes()) for p in folder.rglob("*") if p.is_file()}


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def rewind(folder):
    """As if killed after step 12 was logged, and before it was saved."""
    (folder / "result.json").unlink()
    shutil.rmtree(folder / "checkpoints" / "12")


def assert_same_run(folder, expected):
    assert losses_of(folder) == losses_of(expected)
    assert_trees_close(pretrax.load(folder).weights, pretrax.load(expected).weights, 0)


def at_step(monkeypatch, step, action):
    publish = Loop._publish

    def hooked(self, record):
        publish(self, record)
        if record["step"] == step:
            action()

    monkeypatch.setattr(Loop, "_publish", hooked)


def test_ctrl_c_saves_and_the_same_command_goes_on(tmp_path, settings, unbroken, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, settings)
    assert checkpoints(tmp_path) == ["3"]
    assert not (tmp_path / "result.json").exists()
    result = train(tmp_path, settings)
    assert_same_run(tmp_path, unbroken)
    assert result["targets"] == json.loads((unbroken / "result.json").read_text())["targets"]


def test_killed_and_terminated_processes_end_as_an_unbroken_one(tmp_path, settings):
    settings = settings | {"train.steps": 40, "train.checkpoint_every": 2}
    train(tmp_path / "unbroken", settings)
    folder = tmp_path / "broken"
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "pretrax", "train", "--workdir", str(folder), *flags]
    for number, lines in ((signal.SIGKILL, 5), (signal.SIGTERM, 12), (signal.SIGKILL, 23)):
        process = subprocess.Popen(command, stderr=subprocess.PIPE)
        metrics = folder / "metrics.jsonl"
        while not metrics.exists() or metrics.read_bytes().count(b"\n") < lines:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(number)
        output = process.communicate()[1].decode()
        assert process.returncode == -number
        if number == signal.SIGTERM:
            assert f"Saved step {logged(folder)[-1]['step']}." in output
    train(folder, settings)
    assert_same_run(folder, tmp_path / "unbroken")
    assert checkpoints(folder) == ["38", "40"]


def test_a_finished_run_says_so_and_changes_nothing(run, settings, capsys):
    before = contents(run)
    assert train(run, settings) == json.loads((run / "result.json").read_text())
    assert "finished at step 12" in capsys.readouterr().err
    assert contents(run) == before


def test_a_run_killed_just_before_its_result_writes_it(run, settings):
    expected = json.loads((run / "result.json").read_text())
    (run / "result.json").unlink()
    assert train(run, settings)["valid_loss"] == expected["valid_loss"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.width": 32}, "model.width was 16 and is now 32"),
        ({"optimizer.lr": 0.5}, "optimizer.lr was 0.01"),
        ({"train.seed": 1}, "train.seed"),
        ({"objective.rate": 0.5}, "objective.rate"),
        ({"data.vocab_size": 290}, "data.vocab_size"),
        ({"train.steps": 20}, "train.steps was 12 and is now 20.*--extend"),
    ],
)
def test_a_setting_that_would_alter_the_result_is_refused_by_name(run, settings, change, message):
    before = contents(run)
    with pytest.raises(PretraxError, match=message):
        train(run, settings | change)
    assert contents(run) == before


def test_text_may_move_but_not_change(tmp_path, run, settings, unbroken):
    rewind(run)
    other = write_stories(tmp_path / "other.jsonl", documents=60, seed=7)
    with pytest.raises(PretraxError, match=r"data\.train is not the text"):
        train(run, settings, data__train=other)
    train(run, settings, data__train=str(shutil.copy(settings["data.train"], tmp_path)))
    assert_same_run(run, unbroken)


def test_another_tokenizer_in_the_folder_is_refused(run, settings):
    tokenizer = json.loads((run / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    (run / "tokenizer.json").write_text(json.dumps(tokenizer))
    for use in (lambda: train(run, settings), lambda: pretrax.load(run)):
        with pytest.raises(PretraxError, match="not the tokenizer"):
            use()


def test_extending_is_explicit_and_lays_the_schedule_over_the_new_length(run, settings, unbroken):
    with pytest.raises(PretraxError, match="larger"):
        train(run, settings, extend=True, train__steps=10)
    assert train(run, settings, extend=True, train__steps=20)["steps"] == 20
    assert losses_of(run)[:12] == losses_of(unbroken)
    assert [record["lr"] for record in logged(run)[12:]] == pytest.approx(
        0.01 * np.arange(8, 0, -1) / 14
    )


def test_a_budget_in_seconds_is_timed_once(tmp_path, settings, unbroken, monkeypatch):
    time_a_step = Session._time_a_step
    monkeypatch.setattr(Session, "_time_a_step", lambda self: 0 * time_a_step(self) + 0.5)
    settings = {key: value for key, value in settings.items() if key != "train.steps"}
    train(tmp_path, settings, train__seconds=6)
    rewind(tmp_path)
    monkeypatch.setattr(Session, "_time_a_step", lambda self: 0.1)
    train(tmp_path, settings, train__seconds=6)
    assert_same_run(tmp_path, unbroken)


def test_a_checkpoint_moves_between_device_layouts(run, settings, unbroken):
    rewind(run)
    train(run, settings, mesh__data=2, mesh__fsdp=2)
    np.testing.assert_allclose(losses_of(run), losses_of(unbroken), rtol=1e-5)
    assert_trees_close(pretrax.load(run).weights, pretrax.load(unbroken).weights, 1e-4)


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, settings, name):
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    with pytest.raises(PretraxError, match="does not hold a run"):
        train(tmp_path, settings)
    assert contents(tmp_path) == before


def test_a_second_process_is_refused(run, settings):
    rewind(run)
    with RunFolder(run).locked(), pytest.raises(PretraxError, match="Another process"):
        train(run, settings)


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip_bits(checkpoint):
    for file in (checkpoint / "weights").glob("ocdbt.process_0/d/*"):
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 0x10
        file.write_bytes(data)


DAMAGE = {
    "emptied": lambda path: (shutil.rmtree(path), path.mkdir()),
    "truncated": lambda path: os.truncate(largest_file(path / "optimizer"), 10),
    "flipped": flip_bits,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_reported_kept_and_passed_over(
    run, settings, unbroken, capsys, damage
):
    (run / "result.json").unlink()
    DAMAGE[damage](run / "checkpoints" / "12")
    (run / "checkpoints" / "16.orbax-checkpoint-tmp").mkdir()
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 13, "lo')
    train(run, settings)
    output = capsys.readouterr().err
    assert "Cannot read" in output and "Resuming from step 8" in output
    assert checkpoints(run) == ["12", "12.damaged-1", "8"]
    assert_same_run(run, unbroken)


def test_a_run_with_only_damaged_checkpoints_is_not_started_over(run, settings):
    (run / "result.json").unlink()
    for step in checkpoints(run):
        DAMAGE["emptied"](run / "checkpoints" / step)
    with pytest.raises(PretraxError, match="No checkpoint"):
        train(run, settings)
    assert len(logged(run)) == 12


def test_the_latest_and_the_best_are_kept_across_a_restart(tmp_path, settings, monkeypatch):
    validate, worse = Inputs.validate, iter(range(1, 99))

    def worsening(*arguments):
        report, _ = validate(*arguments)
        loss = next(worse)
        return report | {"loss": loss}, loss

    monkeypatch.setattr(Inputs, "validate", worsening)
    train(tmp_path, settings, train__steps=3, train__valid_every=1)
    train(tmp_path, settings, extend=True, train__steps=5, train__valid_every=1)
    assert checkpoints(tmp_path) == ["1", "4", "5"]
    assert (pretrax.load(tmp_path).step, pretrax.load(tmp_path, best=True).step) == (5, 1)


def test_checkpoints_are_also_saved_by_time(tmp_path, settings):
    train(tmp_path, settings, train__steps=3, train__checkpoint_minutes=1e-9)
    assert checkpoints(tmp_path) == ["2", "3"]


def test_a_failed_write_stops_the_run_and_leaves_the_last_checkpoint(
    run, settings, unbroken, monkeypatch
):
    class Full:
        def result(self):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    rewind(run)
    with (
        monkeypatch.context() as patch,
        pytest.raises(PretraxError, match=r"step 12.*No space left"),
    ):
        patch.setattr(ocp, "save_checkpointables_async", lambda *arguments: Full())
        train(run, settings)
    assert checkpoints(run) == ["8"]
    assert not (run / "result.json").exists()


def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_checkpoint(run, settings, monkeypatch):
    restore = Session._restore_or_start

    def poisoned(self):
        state, progress = restore(self)
        return state._replace(weights=jax.tree.map(lambda w: w * np.nan, state.weights)), progress

    rewind(run)
    monkeypatch.setattr(Session, "_restore_or_start", poisoned)
    with pytest.raises(PretraxError, match=r"loss is nan at step 9.*step 8 is intact"):
        train(run, settings)
    assert checkpoints(run) == ["8"]
    assert logged(run)[-1]["step"] == 8
