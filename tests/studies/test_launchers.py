"""The sbatch scripts and the worker environments of a sweep."""

import os

import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options
from submitit.slurm.slurm import _make_sbatch_string

from pretrax import PretraxError
from pretrax.studies.launchers import Slurm
from pretrax.studies.places import local_places


@pytest.fixture
def create_script(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda command: command)

    def create_script_lines(**options):
        parameters = Slurm(tmp_path, options, workers=None).parameters
        return _make_sbatch_string("command", tmp_path, **parameters).splitlines()

    return create_script_lines


@pytest.mark.parametrize(
    ("options", "expected_seconds"),
    [({}, 900), ({"time": "6"}, 120), ({"signal-delay-s": "1800"}, 1800)],
)
def test_a_job_is_signalled_in_time_to_save(create_script, options, expected_seconds):
    signal_lines = [line for line in create_script(**options) if "--signal" in line]
    assert signal_lines == [f"#SBATCH --signal=USR2@{expected_seconds}"]


@pytest.mark.parametrize("seconds", ["600", "-1", "5m", True])
def test_an_invalid_signal_delay_is_rejected(create_script, seconds):
    with pytest.raises(PretraxError, match="below the time limit of 600 seconds"):
        create_script(time=10, signal_delay_s=seconds)


def test_cpus_per_gpu_replaces_the_default_cpu_count(create_script):
    cpu_lines = [line for line in create_script(cpus_per_gpu=8) if "--cpus" in line]
    assert cpu_lines == ["#SBATCH --cpus-per-gpu=8"]


@pytest.mark.parametrize("variable", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_workers_divide_a_gpus_memory_whichever_variable_is_set(monkeypatch, variable):
    monkeypatch.setattr(os, "environ", {variable: "0.9"})
    os.environ.update(local_places("gpu", devices=1, each=1, workers=4)[0].environment)
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.2
