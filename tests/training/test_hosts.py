"""Two real processes on loopback, each with two devices."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from support import losses_of, train

from pretrax.training.hosts import slurm_gpus
from pretrax.training.run_folder import RunFolder

pytestmark = pytest.mark.integration

# Gloo has no setting for the interface that it listens on.
ON_LOOPBACK = """
import functools, sys
from jax._src.lib import _jax
make = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(make, hostname="127.0.0.1")
from pretrax.cli.main import main
sys.exit(main())
"""


@pytest.fixture
def start():
    started = []

    def both(workdir, settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        flags = [f"--config.{key}={value}" for key, value in settings.items()]
        command = [
            sys.executable,
            "-c",
            ON_LOOPBACK,
            "train",
            f"--workdir={workdir}",
            "--json",
            *flags,
        ]
        started.extend(
            subprocess.Popen(
                [*command, f"--coordinator={address}", "--processes=2", f"--process-id={index}"],
                env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
                stdout=subprocess.PIPE,
            )
            for index in range(2)
        )
        return started[-2:]

    yield both
    for process in started:
        process.kill()


def wait_for(workdir, step, processes):
    while RunFolder(workdir).last_logged_step() < step:
        assert all(process.poll() is None for process in processes)
        time.sleep(0.01)


def test_two_processes_match_one_stop_together_and_resume_exactly(tmp_path, corpus, start):
    settings = corpus | {
        "objective.name": "memory_lm",
        "model.dropout": 0.1,
        "mesh.data": 2,
        "mesh.fsdp": 2,
        "train.steps": 60,
        "train.checkpoint_every": 10,
        "optimizer.lr": 1e-3,
    }
    alone = train(tmp_path / "one", settings)
    leader, other = start(tmp_path / "two", settings)
    result = json.loads(leader.communicate(timeout=200)[0].splitlines()[-1])  # Gloo prints too
    assert b"valid_loss" not in other.communicate(timeout=20)[0]
    assert (other.returncode, leader.returncode) == (0, 0)
    assert result["valid_loss"] == pytest.approx(alone["valid_loss"], abs=1e-4)
    np.testing.assert_allclose(losses_of(tmp_path / "two"), losses_of(tmp_path / "one"), atol=1e-4)

    broken = tmp_path / "broken"
    leader, other = processes = start(broken, settings)
    wait_for(broken, 3, processes)
    other.terminate()
    assert (leader.wait(60), other.wait(60)) == (1, -signal.SIGTERM)
    stopped = RunFolder(broken).last_logged_step()
    assert (broken / "checkpoints" / str(stopped)).exists()

    leader, other = processes = start(broken, settings)
    wait_for(broken, stopped + 15, processes)
    other.kill()
    assert leader.wait(60) != 0

    assert [process.wait(200) for process in start(broken, settings)] == [0, 0]
    assert losses_of(broken) == losses_of(tmp_path / "two")


@pytest.mark.parametrize(
    ("visible", "tasks", "task", "expected"),
    [
        ("0,1,2,3", 2, 0, [0, 1, 2, 3]),
        ("0,1,2,3", 8, 3, [3]),
        ("0,1,2,3", 4, 1, [2, 3]),
        ("2", 8, 2, [0]),
    ],
)
def test_slurm_tasks_share_out_their_nodes_gpus(visible, tasks, task, expected):
    environment = {
        "CUDA_VISIBLE_DEVICES": visible,
        "SLURM_GPUS_ON_NODE": "4",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_LOCALID": str(task),
    }
    assert slurm_gpus(environment) == expected
