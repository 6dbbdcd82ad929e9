"""What the loop reads from the device, and when."""

import json
import signal

import jax
import numpy as np
import pytest
from support import logged, train

from pretrax.errors import Diverged
from pretrax.training.step import Stepper, StepResult

pytestmark = pytest.mark.integration


class ObservedArray:
    """A device array that records each transfer and each wait, with the last dispatched step."""

    def __init__(self, array, step, observer):
        self.array = array
        self.step = step
        self.observer = observer

    def __array__(self, dtype=None, copy=None):
        self.observer.transfers.add((self.step, self.observer.dispatched_step))
        return np.asarray(self.array, dtype)

    def block_until_ready(self):
        self.observer.completed_step = max(self.observer.completed_step, self.step)
        self.array.block_until_ready()


class StepObserver:
    def __init__(self):
        self.dispatched_step = 0
        self.completed_step = 0
        self.queue_lengths = []
        self.transfers = set()
        self.hooks = {}

    def observe_result(self, result: StepResult):
        self.dispatched_step += 1
        self.queue_lengths.append(self.dispatched_step - self.completed_step)
        if hook := self.hooks.get(self.dispatched_step):
            result = hook(result)
        return jax.tree.map(lambda array: ObservedArray(array, self.dispatched_step, self), result)


@pytest.fixture
def observer(monkeypatch):
    step_observer = StepObserver()
    run_step = Stepper.step

    def run_observed_step(*arguments):
        state, result = run_step(*arguments)
        return state, step_observer.observe_result(result)

    monkeypatch.setattr(Stepper, "step", run_observed_step)
    return step_observer


def test_results_are_transferred_only_for_logged_or_saved_steps(tmp_path, corpus, observer):
    train(tmp_path, corpus, train__steps=12, train__log_every=5, train__checkpoint_every=8)
    # A logged step is read once its successor is dispatched, and a saved one at once.
    transfer_steps = [2, 6, 6, 6, 6, 8, 8, 8, 11, 11, 12, 12]
    assert observer.transfers == set(enumerate(transfer_steps, start=1))
    assert [record["step"] for record in logged(tmp_path)] == [1, 5, 10, 12]


@pytest.mark.parametrize("log_every", [1, 1000])
def test_one_step_is_queued_behind_the_running_step(tmp_path, corpus, observer, log_every):
    train(tmp_path, corpus, train__log_every=log_every)
    assert observer.queue_lengths == [1, 2, 2, 2, 2, 2]


def test_the_logging_interval_changes_no_result(tmp_path, corpus):
    timings = dict.fromkeys(["seconds", "tokens_per_second", "train_seconds", "input_wait_seconds"])
    expected = train(tmp_path / "dense", corpus, train__log_every=1)
    train(tmp_path / "sparse", corpus, train__log_every=4)
    result = json.loads((tmp_path / "sparse" / "result.json").read_text())
    assert result | timings == expected | timings
    dense_records = [record | timings for record in logged(tmp_path / "dense")]
    sparse_records = [record | timings for record in logged(tmp_path / "sparse")]
    assert sparse_records == [dense_records[step - 1] for step in (1, 4, 6)]


def test_divergence_at_an_unlogged_step_is_named_and_not_saved(tmp_path, corpus, observer):
    observer.hooks[4] = lambda result: result._replace(gradient_norm=result.gradient_norm * np.inf)
    with pytest.raises(Diverged, match=r"gradient is inf at step 4\. The checkpoint of step 3 "):
        train(tmp_path, corpus, train__log_every=1000, train__checkpoint_every=3)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["3"]


def test_a_signal_at_an_unlogged_step_saves_that_step(tmp_path, corpus, observer):
    def interrupt_process(result):
        signal.raise_signal(signal.SIGINT)
        return result

    observer.hooks[3] = interrupt_process
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, corpus, train__log_every=1000)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["3"]
