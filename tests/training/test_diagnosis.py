"""Divergence and overfitting, as `train` and the commands that read a run report them."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import train

import pretrax
from pretrax.cli.main import main
from pretrax.errors import Diverged
from pretrax.training import diagnosis
from pretrax.training.loop import list_epoch_validations
from pretrax.training.run_folder import RunFolder


def test_a_finite_divergence_fails_each_time_and_is_flagged_by_compare(tmp_path, corpus, capsys):
    flags = [f"--config.{key}={value}" for key, value in (corpus | {"optimizer.lr": 100}).items()]
    for _ in range(2):
        assert main(["train", f"--workdir={tmp_path / 'run'}", *flags]) == 1
        assert "error: The training loss rose from" in capsys.readouterr().err
    assert math.isfinite(RunFolder(tmp_path / "run").result()["valid_loss"])
    assert pretrax.compare(tmp_path)["arms"][0]["status"] == "diverged"
    pretrax.load(tmp_path / "run")
    assert "The run has diverged" in capsys.readouterr().err


def test_a_non_finite_run_is_flagged_by_compare(tmp_path, corpus):
    with pytest.raises(Diverged):
        train(tmp_path / "run", corpus, optimizer__lr=1e30)
    assert pretrax.compare(tmp_path / "run")["arms"][0]["status"] == "diverged"


def test_a_run_that_learns_nothing_has_not_diverged_and_a_warm_start_can(tmp_path, corpus):
    source = str(tmp_path / "source")
    result = train(source, corpus, optimizer__lr=1e-12, train__steps=20)
    assert result["divergence"] is None
    assert result["probe"]["latest"] == pytest.approx(result["probe"]["initial"], abs=1e-5)
    with pytest.raises(Diverged, match="training loss rose"):
        train(tmp_path / "warm", corpus, optimizer__lr=100, train__init_from=source)


@pytest.mark.parametrize(
    ("lowest", "final", "untrained", "steps", "is_diverged"),
    [
        pytest.param(6.2, 19.2, 6.2, 5, True, id="a short run explodes"),
        pytest.param(6.2, 6.8, 6.2, 100, True, id="ends above untrained weights"),
        pytest.param(3.0, 5.9, 6.2, 100, True, id="collapses after learning"),
        pytest.param(3.0, 6.0, None, 100, True, id="a warm start collapses"),
        pytest.param(43.0, 55.0, 43.0, 3, False, id="RTD's first updates overshoot"),
        pytest.param(22.0, 27.0, 43.0, 100, False, id="RTD's generator improves"),
        pytest.param(3.0, 3.7, None, 100, False, id="a warm start warms up again"),
        pytest.param(0.01, 0.4, None, 100, False, id="fine-tuning fluctuates near 0"),
        pytest.param(0.0, 0.2, 0.0, 100, False, id="a student leaves its teacher"),
        pytest.param(-3.0, -2.9, -2.9, 100, False, id="a negative loss"),
    ],
)
def test_the_divergence_rule(lowest, final, untrained, steps, is_diverged):
    assert (diagnosis.judge_losses(lowest, final, untrained, steps) is not None) == is_diverged


MIXTURE = {"parts": {"clm": 5, "rtd": 5}, "valid_rtd_loss": 20, "valid_clm_loss": 6}


@pytest.mark.parametrize(
    ("first_record", "result", "is_diverged"),
    [
        pytest.param({}, {}, True, id="both losses rose"),
        pytest.param({}, {"loss": 0.1}, False, id="overfitted"),
        pytest.param({"rtd_loss": 8}, MIXTURE, True, id="the main part was first"),
        pytest.param({"clm_loss": 8}, MIXTURE, False, id="another part was first"),
    ],
)
def test_a_run_without_a_probe_is_judged_by_its_log(
    tmp_path, run_of, first_record, result, is_diverged
):
    run = RunFolder(tmp_path)
    run.config_file.write_bytes(RunFolder(run_of()).config_file.read_bytes())
    run.metrics_file.write_text(json.dumps({"step": 1, "loss": 8} | first_record) + "\n")
    run.result_file.write_text(json.dumps({"steps": 99, "loss": 20, "valid_loss": 20} | result))
    assert (diagnosis.find_divergence(run) is not None) == is_diverged


def test_a_validation_loss_that_rises_with_the_training_loss_is_no_overfitting():
    result = {"steps": 100, "best_step": 20, "best_valid_loss": 3.0, "valid_loss": 4.0}
    overfitted = result | {"epochs": 5, "probe": {"at_best_step": 22, "latest": 9}}
    assert diagnosis.select_step(overfitted) == diagnosis.select_step(result) == 20
    assert diagnosis.select_step(result | {"probe": {"at_best_step": 22, "latest": 25}}) == 100
    assert diagnosis.select_step(result | {"valid_discriminator_loss": 0.3}) == 100
    assert diagnosis.select_step(overfitted | {"epochs": 0.5}) == 100
    assert diagnosis.select_step(overfitted | {"valid_loss": 3.001}) == 100


@given(st.integers(1, 10**7), st.floats(0.01, 1e6))
def test_epoch_validations_are_few_and_independent_of_the_budget(steps, steps_per_epoch):
    validation_steps = list_epoch_validations(steps, steps_per_epoch)
    assert len(validation_steps) <= 5 * math.log(steps + 1)
    assert all(round(steps_per_epoch) <= step < steps for step in validation_steps)
    assert validation_steps <= list_epoch_validations(2 * steps, steps_per_epoch)


def test_fifty_epochs_are_validated_a_quarter_apart():
    epochs = [step // 100 for step in sorted(list_epoch_validations(5000, 100))]
    assert epochs == [1, 2, 3, 4, 5, 7, 9, 12, 15, 19, 24, 30, 38, 48]
