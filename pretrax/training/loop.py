"""The training loop: step, log, validate, save."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from pretrax.errors import Diverged, PretraxError
from pretrax.files import write_text
from pretrax.objectives.tasks import TaskObjective
from pretrax.terminal import console
from pretrax.training import diagnosis, hosts
from pretrax.training.blueprint import Weights
from pretrax.training.checkpoints import Checkpoints
from pretrax.training.config import Config
from pretrax.training.display import Display
from pretrax.training.logs import MetricsLog, NoLog, Record
from pretrax.training.losses import labelled
from pretrax.training.material import Material
from pretrax.training.optimizers import Schedule
from pretrax.training.profiling import Profile
from pretrax.training.run_folder import RunFolder
from pretrax.training.step import State, Stepper, StepResult

PROBE_SEQUENCE_COUNT = 64
MAX_PROBE_BATCH_COUNT = 16
MIN_VALIDATION_INTERVAL = 10
VALIDATION_GROWTH = 0.25


def list_epoch_validations(steps: int, steps_per_epoch: float) -> set[int]:
    """Return the steps to validate at, so that a run that repeats its text keeps its best weights.

    They are ends of epochs, and each is at least `VALIDATION_GROWTH` later than the one before.
    """
    validation_steps: set[int] = set()
    step = 0
    epoch_count = 0
    while True:
        interval = max(MIN_VALIDATION_INTERVAL, VALIDATION_GROWTH * step)
        epoch_count += math.ceil(interval / steps_per_epoch)
        step = round(epoch_count * steps_per_epoch)
        if step > steps - MIN_VALIDATION_INTERVAL:
            return validation_steps
        validation_steps.add(step)


@dataclass
class Progress:
    """What the host has counted so far. It is saved with the arrays."""

    step: int = 0
    train_seconds: float = 0.0
    """Compiling included; tokenizing and validating left out."""
    input_wait_seconds: float = 0.0
    targets: dict[str, float] = field(default_factory=dict)
    empty_batches: int = 0
    loss: float | None = None
    validation: dict[str, Any] = field(default_factory=dict)
    """The latest."""
    best_step: int | None = None
    best_valid_loss: float | None = None
    least_cost: float | None = None
    probe: dict[str, Any] = field(default_factory=dict)
    """The probe's "batch_count", and its "initial", "lowest", "at_best_step" and "latest" loss."""
    divergence: str | None = None
    """Why the run has diverged, as judged at its last step."""


class Watch(NamedTuple):
    """Shown the step and the weights after each of so many equal parts of a run but the last."""

    parts: int
    look: Callable[[int, Weights], None]

    def steps(self, total: int) -> set[int]:
        return {total * part // self.parts for part in range(1, self.parts)}


class DispatchedStep(NamedTuple):
    """A step whose `result` is still on the device."""

    step: int
    part: str
    result: StepResult


@dataclass
class Loop:
    config: Config
    stepper: Stepper
    schedule: Schedule
    steps: int
    material: Material
    folder: RunFolder
    checkpoints: Checkpoints
    progress: Progress
    watch: Watch | None = None
    seconds_at_peak: float | None = None
    """What a step's model FLOPs would take at the devices' peak, if that is known."""

    def run(self, state: State, stop: list[int]) -> None:
        """Trains to the last step, or until `stop` holds a signal. Either way, it saves."""
        self.display = Display(self.progress.step, self.steps)
        self.log = MetricsLog(self.folder, self.progress.step) if hosts.is_leader() else NoLog()
        self.clock = self.saved_at = time.perf_counter()
        self.durations: collections.deque[float] = collections.deque(maxlen=20)
        self.unread_steps: list[DispatchedStep] = []
        self.first_step = self.progress.step + 1
        self.profile = Profile(self.folder, self.first_step, self.config.train.profile_steps)
        divergence_file = self.folder.path / diagnosis.DIVERGENCE_FILE
        if hosts.is_leader():
            divergence_file.unlink(missing_ok=True)
        with contextlib.closing(self.log), contextlib.closing(self.profile), self.display.shown():
            try:
                self._steps(state, stop)
            except BaseException as error:
                if isinstance(error, Diverged) and hosts.is_leader():
                    write_text(divergence_file, str(error).partition(". ")[0] + ".")
                # A save that needs a lost process would never end.
                self.checkpoints.wait(block=not hosts.are_several())
                raise
            self.checkpoints.wait()
        if self.progress.step < self.steps:
            console.print(f"Saved step {self.progress.step}. Run the same command to go on.")

    def _steps(self, state: State, stop: list[int]) -> None:
        train, seed = self.config.train, np.uint32(self.config.train.seed)
        turns, parts = self.stepper.objective.turns, list(self.stepper.parts)
        starts, stops = (turns.taken(step, self.steps) for step in (self.progress.step, self.steps))
        batches = {
            part: self.material.batches(start, stop, self.stepper.own_rows(), part)
            for part, start, stop in zip(parts, starts, stops, strict=True)
            if start < stop
        }
        watched = self.watch.steps(self.steps) if self.watch else ()
        epoch_validations = list_epoch_validations(self.steps, self.material.epoch)
        if isinstance(self.stepper.objective, TaskObjective):  # valid_every is already an epoch.
            epoch_validations.clear()
        if self.progress.step == 0:
            self.progress.probe["initial"] = self._measure_probe(state)
        running: DispatchedStep | None = None
        for step in range(self.first_step, self.steps + 1):
            asked, part = time.perf_counter(), parts[turns.at(step - 1, self.steps)]
            rows = next(batches[part])
            self.progress.input_wait_seconds += time.perf_counter() - asked
            self.profile.before(step, state)
            state, result = self.stepper.step(
                state, self.stepper.spread(rows), seed, self.schedule, part
            )
            if step == self.first_step and self.stepper.kernels:
                console.print(f"Attention: {', '.join(sorted(self.stepper.kernels))}")
            # The host waits for the previous step only, so the device always has a step queued.
            if running is not None:
                self._wait_for_step(running)
                if self._is_logged(running.step):
                    self._publish(self._fetch_record())
            running = DispatchedStep(step, part, result)

            unsaved_minutes = (time.perf_counter() - self.saved_at) / 60
            stopping, overdue = hosts.reduce_any(
                [bool(stop), unsaved_minutes > train.checkpoint_minutes]
            )
            validate = (
                step % train.valid_every == 0 or step in epoch_validations or step == self.steps
            )
            save = validate or overdue or stopping or step % train.checkpoint_every == 0
            if save or step in watched:
                self._wait_for_step(running)
                running = None
                record = self._fetch_record()
                if self.watch and step in watched:
                    with self._off_the_clock():
                        self.watch.look(step, state.weights)
                if validate:
                    record |= self._validate(state)
                self._publish(record)
            if save:
                self._save(state)
            if stopping:
                return
            self.checkpoints.wait(block=False)

    def _is_logged(self, step: int) -> bool:
        return step == 1 or step % self.config.train.log_every == 0

    def _wait_for_step(self, dispatched: DispatchedStep) -> None:
        """Block until the device has finished `dispatched`, and time it. Transfer nothing."""
        jax.block_until_ready(dispatched.result)
        now = time.perf_counter()
        self.progress.train_seconds += now - self.clock
        if dispatched.step > self.first_step:  # the first one compiles
            self.durations.append(now - self.clock)
        self.clock = now
        self.unread_steps.append(dispatched)
        self.display.set_completed(dispatched.step)

    def _fetch_record(self) -> Record:
        """Transfer and count the results of all unread steps, and return the last one's record."""
        results = jax.device_get([dispatched.result for dispatched in self.unread_steps])
        for dispatched, result in zip(self.unread_steps, results, strict=True):
            report = self._count_step(dispatched._replace(result=result))
        self.unread_steps.clear()
        tokens = math.prod(self.material.shape)
        if self.seconds_at_peak and self.durations:
            report["utilization"] = self.seconds_at_peak / self._pace()
        return {
            "step": self.progress.step,
            **report,
            "lr": float(result.rate),
            "gradient_norm": float(result.gradient_norm),
            "tokens": self.progress.step * tokens,
            "seconds": self.progress.train_seconds,
            "tokens_per_second": tokens / self._pace() if self.durations else None,
        }

    def _count_step(self, fetched: DispatchedStep) -> Record:
        """Add a result on the host to `self.progress`, and return its loss and metrics."""
        progress = self.progress
        totals = fetched.result.totals
        progress.step = fetched.step
        report = totals.report(self.stepper.objective.parts[fetched.part], fetched.part)
        self._require_finite(loss=report["loss"], gradient=fetched.result.gradient_norm)
        progress.loss = report["loss"]
        progress.empty_batches += not any(totals.counts.values())
        for term, count in totals.counts.items():
            name = labelled(fetched.part, term)
            progress.targets[name] = progress.targets.get(name, 0.0) + float(count)
        return report

    def _pace(self) -> float:
        return sum(self.durations) / max(1, len(self.durations))

    def _require_finite(self, **figures: Any) -> None:
        for name, value in figures.items():
            if not math.isfinite(value):
                self.checkpoints.wait()
                saved = self.checkpoints.steps()
                kept = f"The checkpoint of step {saved[-1]} is intact. " if saved else ""
                raise Diverged(
                    f"The {name.replace('_', ' ')} is {value} at step {self.progress.step}. {kept}"
                    f"{diagnosis.DIVERGENCE_REMEDY}"
                )

    def _publish(self, record: Record) -> None:
        logged = self._is_logged(record["step"]) or "valid_loss" in record
        if logged:
            self.log.write(record)
        self.display.update(record, self._pace(), logged)

    def _validate(self, state: State) -> Record:
        progress = self.progress
        try:
            with self._off_the_clock():
                report, cost = self.material.validate(self.stepper, state.weights)
        except PretraxError:
            self._save(state)
            raise
        probe_loss = self._measure_probe(state)
        self._require_finite(validation_loss=report["loss"], training_loss=probe_loss)
        if report.get("text_fraction") != progress.validation.get("valid_text_fraction"):
            progress.least_cost = None  # The earlier validations read other text.
        progress.validation = {f"valid_{name}": value for name, value in report.items()}
        if progress.least_cost is None or cost < progress.least_cost:
            progress.best_step, progress.best_valid_loss = progress.step, report["loss"]
            progress.least_cost = cost
            progress.probe["at_best_step"] = probe_loss
        progress.divergence = None
        if progress.step == self.steps:
            untrained_loss = None if self.config.train.init_from else progress.probe.get("initial")
            progress.divergence = diagnosis.judge_losses(
                progress.probe["lowest"], probe_loss, untrained_loss, self.steps
            )
        return progress.validation

    @cached_property
    def _probe_part(self) -> str:
        """Return the label of the part that has the most steps in the last phase."""
        weights = self.stepper.objective.turns.phases[-1].weights
        return list(self.stepper.parts)[np.argmax(weights)]

    @cached_property
    def _probe_batches(self) -> list[tuple[Any, np.ndarray]]:
        """Return this process's share of the first training batches, with sequence indices."""
        batch_size = self.stepper.batch_size
        batch_count = min(
            math.ceil(PROBE_SEQUENCE_COUNT / batch_size), MAX_PROBE_BATCH_COUNT, self.steps
        )
        batch_count = self.progress.probe.setdefault("batch_count", batch_count)
        indices = self.stepper.own_rows()
        batches = self.material.batches(0, batch_count, indices, self._probe_part)
        return [
            (batch, np.array(indices, np.uint32) + number * batch_size)
            for number, batch in enumerate(batches)
        ]

    def _measure_probe(self, state: State) -> float:
        """Return the probe loss, and record it as the latest and, if it is, the lowest."""
        part = self._probe_part
        with self._off_the_clock():
            totals = self.stepper.validate(state.weights, self._probe_batches, part)
        loss = float(totals.loss(self.stepper.objective.parts[part]))
        probe = self.progress.probe
        probe["latest"] = loss
        probe["lowest"] = min(probe.get("lowest", loss), loss)
        return loss

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.clock += time.perf_counter() - started

    def _save(self, state: State) -> None:
        self.log.sync()
        progress = self.progress
        self.checkpoints.save(progress.step, state._asdict(), asdict(progress), progress.best_step)
        self.saved_at = time.perf_counter()
