import json
import logging
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import multihost_utils
from support import small_config, toy_vocabulary, train

from pretrax.errors import PretraxError
from pretrax.models.devices import Device
from pretrax.training import hosts, memory_search
from pretrax.training.memory import Footprint, count_program_bytes
from pretrax.training.memory_search import Choice, search_memory
from pretrax.training.planning import Plan
from pretrax.training.step import Stepper

pytestmark = pytest.mark.integration

SETTINGS = {
    "model__layers": 1,
    "model__precision": "float32",
    "optimizer__name": "adamw",
    "train__batch_size": 16,
    "mesh__data": 1,
}
POLICY_FACTORS = {"none": 1.0, "cheap": 0.5, "all": 0.2}


def create_plan(**settings):
    device = Device("mock", "gpu", memory=1e9)
    return Plan(small_config(**SETTINGS | settings), toy_vocabulary(100), device=device)


class Search(NamedTuple):
    choice: Choice
    compiled: list[tuple[str, int]]


def compute_mock_bytes(policy, count):
    return 100 + 4000 * POLICY_FACTORS[policy] / count


def search_with_mock_compiler(plan, free_bytes, estimate_error=1.0, refuses=False, **options):
    """Search with the sizes of `compute_mock_bytes`, whose estimate is off by `estimate_error`."""
    compiled = []

    def estimate_bytes(footprint, count):
        policy = footprint.model.rematerialize.replace("auto", "none")
        return estimate_error * compute_mock_bytes(policy, count)

    class MockStepper(NamedTuple):
        key: tuple[str, int]
        parts = ("",)

        def compile_step(self, part):
            compiled.append(self.key)
            if refuses and compute_mock_bytes(*self.key) > free_bytes:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm.")
            return compute_mock_bytes(*self.key)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Footprint, "total", estimate_bytes)
        patch.setattr(memory_search, "count_program_bytes", float)
        patch.setattr(
            Plan, "stepper", lambda p, devices: MockStepper((p.rematerialization, p.microbatches))
        )
        return Search(search_memory(plan, free_bytes, validates=False, **options), compiled)


@pytest.fixture(scope="module")
def plan():
    return create_plan()


@given(free_bytes=st.integers(170, 6000), error=st.sampled_from([0.3, 0.8, 1.0, 1.2, 3.0]))
def test_the_search_finds_the_first_fit_in_two_compilations(plan, free_bytes, error):
    candidates = [(policy, count) for policy in POLICY_FACTORS for count in (1, 2, 4, 8, 16)]
    expected = next(key for key in candidates if compute_mock_bytes(*key) <= 0.9 * free_bytes)
    choice, compiled = search_with_mock_compiler(plan, free_bytes, error)
    assert choice.fits
    assert (choice.plan.rematerialization, choice.plan.microbatches) == expected
    assert len(compiled) <= (1 if error == 1 else 2)


def test_a_compiler_that_refuses_a_program_moves_the_search_on(plan):
    choice, compiled = search_with_mock_compiler(plan, 700, estimate_error=0.1, refuses=True)
    assert compiled[0] == ("none", 1)
    assert choice.stepper.key == ("none", 8)


@pytest.mark.parametrize(("stored_count", "expected"), [(8, 8), (2, 4), (3, 4)])
def test_a_stored_count_is_kept_if_it_fits_and_divides_the_rows(plan, stored_count, expected):
    search = search_with_mock_compiler(plan, 1500, stored_microbatches=stored_count)
    assert search.compiled == [("none", expected)]


def test_every_process_follows_the_one_with_the_least_memory(plan, monkeypatch):
    monkeypatch.setattr(hosts, "are_several", lambda: True)
    # The other process has half of this one's memory, and its programs are twice as large.
    monkeypatch.setattr(
        multihost_utils, "process_allgather", lambda x: np.array([x, max(x / 2, 2 * x)])
    )
    assert memory_search.get_free_bytes(plan) == plan.device.memory / 2
    assert search_with_mock_compiler(plan, 1500).choice.stepper.key == ("none", 8)


def test_given_settings_are_not_changed():
    search = search_with_mock_compiler(create_plan(train__microbatches=2), 1500)
    assert search.compiled == [("cheap", 2)]
    search = search_with_mock_compiler(create_plan(model__rematerialize="none"), 200)
    assert search.compiled == [("none", 16)]
    assert not search.choice.fits


def test_a_validation_step_that_needs_more_than_training_decides():
    plan = create_plan(
        objective__name="memory_lm", objective__eval_memory=512, model__positions="relative"
    )
    training = search_memory(plan, 1e9, validates=False)
    choice = search_memory(plan, 1e9)
    assert choice.required_bytes > 2 * training.required_bytes


def mock_accelerator(monkeypatch, memory):
    monkeypatch.setattr(Device, "here", lambda: Device("mock", "gpu", memory))


def test_a_run_fits_despite_a_low_estimate_and_compiles_no_program_twice(
    tmp_path, corpus, monkeypatch, caplog
):
    sizes = {}
    compile_step = Stepper.compile_step

    def record_size(stepper, part):
        program = compile_step(stepper, part)
        sizes[stepper.microbatches] = count_program_bytes(program)
        return program

    memory = 9e5
    mock_accelerator(monkeypatch, memory)
    monkeypatch.setattr(Stepper, "compile_step", record_size)
    estimate_bytes = Footprint.total
    monkeypatch.setattr(Footprint, "total", lambda *arguments: estimate_bytes(*arguments) / 10)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        train(tmp_path, corpus, **SETTINGS)
    count = json.loads((tmp_path / "config.json").read_text())["resolved"]["microbatches"]
    assert sizes[1] > memory > sizes[count]
    names = re.findall(r"Finished XLA compilation of jit\((_step|_evaluate)\)", caplog.text)
    assert (names.count("_step"), names.count("_evaluate")) == (len(sizes), 1)


def test_a_run_that_cannot_fit_stops_before_it_writes_its_config(tmp_path, corpus, monkeypatch):
    mock_accelerator(monkeypatch, 1e4)
    with pytest.raises(PretraxError, match=r"Out of memory\. A step needs .* mock offers"):
        train(tmp_path, corpus, **SETTINGS)
    assert not (tmp_path / "config.json").exists()
