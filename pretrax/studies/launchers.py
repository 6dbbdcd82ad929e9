"""Running trials through submitit: in local processes, or as Slurm job arrays.

No result is read back through submitit, which would unpickle it. Trials write their own endings.
"""

import os
import shutil
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import submitit
from rich.text import Text
from submitit.core.utils import FailedJobError

from pretrax.data.entries import digest_of
from pretrax.errors import PretraxError
from pretrax.files import appears
from pretrax.studies.places import Place
from pretrax.studies.trials import Trial, ending_file
from pretrax.terminal import console, printable
from pretrax.training.run_folder import RunFolder

YEARS = 5 * 365 * 24 * 60
"""In minutes. Local jobs need a time limit too."""
SLURM_DEFAULTS = {"time": 24 * 60, "cpus_per_task": 2}
DEFAULT_SIGNAL_DELAY_SECONDS = 900
"""The time before a job's limit at which it starts to save: enough for 90 GB at 100 MB/s."""
LONGEST_ARRAY = 1000
"""Slurm's default MaxArraySize allows no more."""


class Launcher(Protocol):
    def settle(self) -> None:
        """Waits for the jobs of an earlier command."""

    def run(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Path]]:
        """Each trial once its job has left, with its log."""


class Local:
    def __init__(self, logs: Path, places: Sequence[Place]) -> None:
        self.executor, self.places = submitit.LocalExecutor(logs), places
        self.executor.update_parameters(timeout_min=YEARS, stderr_to_stdout=True)

    def settle(self) -> None:
        """They stop with their command."""

    def run(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Path]]:
        waiting = deque(trials)
        running: dict[int, tuple[Trial, submitit.Job]] = {}
        try:
            with console.status("") as status:
                while waiting or running:
                    for index, place in enumerate(self.places):
                        if waiting and index not in running:
                            trial = replace(waiting.popleft(), place=place)
                            running[index] = trial, self._submit(trial)
                    status.update(_progress([trial for trial, _ in running.values()]))
                    time.sleep(0.1)
                    for index in [index for index, (_, job) in running.items() if job.done()]:
                        trial, job = running.pop(index)
                        yield trial, job.paths.stdout
        finally:
            _stop([job for _, job in running.values()])

    def _submit(self, trial: Trial) -> submitit.Job:
        # On Ctrl-C, submitit would kill the worker a second later, however long saving takes.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return self.executor.submit(trial, os.getpid())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _progress(trials: Sequence[Trial]) -> Text:
    steps = (RunFolder(trial.folder).last_logged_step() for trial in trials)
    return Text(
        "; ".join(f"{printable(t.title)}: step {n:,}" for t, n in zip(trials, steps, strict=True))
    )


def _stop(jobs: Sequence[submitit.Job]) -> None:
    while running := [job for job in jobs if not job.done()]:
        for job in running:  # again and again: one that is still starting up ignores it
            os.kill(int(job.job_id), signal.SIGTERM)
        time.sleep(0.2)


def _resolve_signal_delay(requested: object, time_limit_minutes: int) -> int:
    """Return how many seconds before its time limit a job is signalled to save and requeue."""
    time_limit_seconds = time_limit_minutes * 60
    if requested is None:
        return min(DEFAULT_SIGNAL_DELAY_SECONDS, time_limit_seconds // 3)
    if not str(requested).isdecimal() or int(str(requested)) >= time_limit_seconds:
        raise PretraxError(
            f"signal_delay_s={requested} must be a whole number of seconds below the time limit "
            f"of {time_limit_seconds} seconds. Change it, or raise time."
        )
    return int(str(requested))


class Slurm:
    def __init__(self, logs: Path, options: Mapping[str, Any], workers: int | None) -> None:
        """`options` are sbatch's, and `signal_delay_s`: the seconds to save before the limit."""
        if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise PretraxError("Slurm's commands are not on the PATH. Leave out --slurm.")
        given = {key.replace("-", "_"): value for key, value in options.items()}
        options = SLURM_DEFAULTS | given
        if "cpus_per_gpu" in given and "cpus_per_task" not in given:
            del options["cpus_per_task"]  # sbatch rejects the two together
        if not str(options["time"]).isdecimal():
            raise PretraxError("Give Slurm's time in minutes, as in time=120.")
        time_limit_minutes = int(options.pop("time"))
        signal_delay = _resolve_signal_delay(
            options.pop("signal_delay_s", None), time_limit_minutes
        )
        self.logs, self.name = logs, f"pretrax-{digest_of(str(logs))[:8]}"
        self.parameters = {
            "job_name": self.name,
            "time": time_limit_minutes,
            "signal_delay_s": signal_delay,
            "array_parallelism": workers or LONGEST_ARRAY,
            "stderr_to_stdout": True,
            "additional_parameters": {"requeue": True} | options,
        }

    def _queued(self) -> set[str]:
        """From squeue: submitit asks sacct, which needs a cluster that keeps accounts."""
        command = ["squeue", "--noheader", "--array", "--format=%i", f"--name={self.name}"]
        for pause in (5, 30, 120, 0):  # a busy controller drops queries
            listing = subprocess.run(command, capture_output=True, text=True)
            if not listing.returncode:
                return set(listing.stdout.split())
            time.sleep(pause)
        raise PretraxError(f"squeue fails: {listing.stderr.strip()} Run the command again later.")

    def settle(self) -> None:
        if self._queued():
            console.print(f"Waiting for the jobs called {self.name}, which are in the queue.")
        while self._queued():
            time.sleep(5)

    def run(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Path]]:
        executor = submitit.SlurmExecutor(self.logs, max_num_timeout=1000)
        executor.update_parameters(**self.parameters)
        jobs: dict[str, tuple[Trial, Path]] = {}
        for start in range(0, len(trials), LONGEST_ARRAY):
            some = trials[start : start + LONGEST_ARRAY]
            try:
                submitted = executor.submit_array(some)
            except FailedJobError as error:
                raise PretraxError(f"{str(error).strip()}. Check the options of --slurm.") from None
            jobs |= {
                job.job_id: (t, job.paths.stdout) for job, t in zip(submitted, some, strict=True)
            }
        console.print(f"{len(jobs)} jobs are queued. scancel --name {self.name} stops them.")
        while jobs:
            time.sleep(5)
            gone, deadline = sorted(jobs.keys() - self._queued()), time.monotonic() + 60
            for trial, log in map(jobs.pop, gone):
                appears(ending_file(trial.folder), max(1, round(deadline - time.monotonic())))
                yield trial, log
