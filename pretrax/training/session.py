"""One `train` or `finetune` command: check everything, then start, resume or extend the run."""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pretrax.data.serialized_tokenizer import SerializedTokenizer
from pretrax.errors import PretraxError, Stopped
from pretrax.files import appears, write_json
from pretrax.models.devices import Device
from pretrax.objectives import Objective
from pretrax.objectives.baselines.counts import Counted
from pretrax.terminal import console
from pretrax.training import advice, diagnosis, hosts, resuming
from pretrax.training.checkpoints import Checkpoints
from pretrax.training.config import Config
from pretrax.training.contract import check_contract, check_source_backbone
from pretrax.training.fitted import fit
from pretrax.training.given_vectors import GivenVectors
from pretrax.training.inputs import Inputs
from pretrax.training.kernel_validation import validate_kernels
from pretrax.training.loop import Loop, Progress, Watch
from pretrax.training.material import Material
from pretrax.training.memory_search import get_free_bytes, search_memory
from pretrax.training.mesh import MeshShape
from pretrax.training.optimizers import Schedule, warmup_steps
from pretrax.training.planning import Plan
from pretrax.training.run_folder import Resolved, RunFolder
from pretrax.training.runtime import tune_runtime
from pretrax.training.signals import deferred_stop
from pretrax.training.step import State, Stepper
from pretrax.training.stored import StoredRun
from pretrax.training.stored_code import fingerprint_code
from pretrax.training.task_record import write_task_record
from pretrax.training.warm_start import check_backbone, warm_start
from pretrax.user_code.trust import record_trust

TRIAL_STEPS = 5


def train(
    config: Config,
    workdir: str | Path,
    gather: Callable[[RunFolder | None], Material],
    announce: Callable[[Objective], None] = lambda objective: None,
    extend: bool = False,
    watch: Watch | None = None,
    steps: int | None = None,
) -> dict[str, Any]:
    """Returns what result.json holds.

    `gather` gets the folder if it holds a run. `announce` is called once the run is found sound.
    A new run takes `steps`, if given, in place of those that its budget comes to.
    """
    folder = RunFolder(workdir)
    tune_runtime()
    MeshShape.of(config.mesh).build()
    _check_kernel(config)
    for snapshot in config.list_snapshots():
        record_trust(snapshot)
    with hosts.explaining_losses():
        earlier = _earlier(folder)
        hosts.require_same("their settings", _shared(config), "Give each the same command.")
        extending = earlier is not None and resuming.check_settings(folder, config, extend)
        material = gather(None if earlier is None else folder)
        hosts.require_same("their text", material.fingerprints(), "Give each the same files.")
        if earlier is not None:
            resuming.check_text(folder, earlier, material.fingerprints())
            if not extending and (result := folder.result()):
                resuming.check_initial_weights(folder, config)
                diagnosis.require_no_divergence(folder)
                console.print(
                    f"{folder.path} finished at step {result['steps']}. Nothing was changed."
                )
                return result
        console.print(material.describe())
        if isinstance(config.draft, Counted) and isinstance(material, Inputs):
            if extending or config.train.init_from:
                raise PretraxError(
                    "Counts are fitted afresh. Leave out --extend and train.init_from."
                )
            return fit(config, material, folder)
        session = Session(config, material, folder, earlier)
        announce(session.plan.objective.main)
        validate_kernels(session.plan.blueprint)
        check_contract(session.plan, material)
        with deferred_stop() as stop, folder.locked() if hosts.is_leader() else nullcontext():
            if earlier != _earlier(folder):
                raise PretraxError(f"Another process has just written to {folder.path}. Try again.")
            with advice.explaining_exhaustion(lambda: session.plan):
                return session.run(extending, stop, watch, steps)


def _earlier(folder: RunFolder) -> Resolved | None:
    return None if folder.is_new() else folder.read()[1]


def _shared(config: Config) -> dict[str, Any]:
    """Hosts may keep the text in different places."""
    shared = config.dotted() | {"code": fingerprint_code(config.list_snapshots())}
    return shared | dict.fromkeys(("data.train", "data.valid", "data.test"))


def _check_kernel(config: Config) -> None:
    if not Device.here().supports_kernel(kernel := config.model.attention):
        raise PretraxError(
            f"This {Device.here().name} has no {kernel} kernel. Set model.attention=auto."
        )


class Session:
    """Making one does every remaining check, but compiles and writes nothing."""

    def __init__(
        self, config: Config, material: Material, folder: RunFolder, earlier: Resolved | None
    ) -> None:
        self.started = time.perf_counter()
        self.config, self.material, self.folder, self.earlier = config, material, folder, earlier
        self.precision = earlier.precision if earlier else config.model.dtype.name
        resolved, train = config.with_model(precision=self.precision), config.train
        self.plan = plan = Plan(resolved, material.vocabulary, material.shape, epoch=material.epoch)
        if material.source:
            check_backbone(material.source, plan.objective)
            check_source_backbone(material.source, plan.blueprint)
        if steps := plan.steps():
            self._warmup(steps)
        self.checkpoints = Checkpoints(folder.checkpoints, train.keep_checkpoints)
        given = None if self.checkpoints.steps() else train.vectors
        self.vectors = GivenVectors(given, material.tokenizer, plan.objective) if given else None
        if earlier and self.checkpoints.steps():
            self.initial_weights = earlier.initial_weights
        else:
            self.initial_weights = resuming.fingerprint_initial_weights(train)
        self.seed = np.uint32(train.seed)
        # Loading and saving a tokenizer again may change its file, so a stored one stays as it is.
        self.serialized_tokenizer = (
            SerializedTokenizer.read_files(folder.path)
            if self.checkpoints.steps()
            else SerializedTokenizer.from_tokenizer(material.tokenizer)
        )

    def _build_stepper(self) -> Stepper:
        """Settle the microbatch count and the rematerialization, and update `self.plan` to them."""
        plan = self.plan
        # Keeping the count keeps the rounding, unless the rows would not fit that way.
        stored_count = self.earlier.microbatches if self.earlier else 0
        if plan.device.platform == "cpu":
            if stored_count in plan.microbatch_counts and plan.allows(stored_count):
                self.plan = plan.with_microbatches(stored_count)
            if not self.plan.fits(self.plan.microbatches, plan.device.memory):
                raise advice.create_memory_error(self.plan)
            return self.plan.stepper()
        console.print("Compiling the step, to choose microbatches that fit the memory.")
        free_bytes = get_free_bytes(plan)
        choice = search_memory(
            plan,
            free_bytes,
            stored_microbatches=stored_count,
            validates=isinstance(self.material, Inputs),
        )
        self.plan = choice.plan
        if choice.required_bytes > free_bytes:
            raise advice.create_memory_error(choice.plan, choice.required_bytes)
        return choice.stepper

    def run(
        self, extending: bool, stop: list[int], watch: Watch | None, given_steps: int | None = None
    ) -> dict[str, Any]:
        self.stepper = self._build_stepper()
        config, folder, plan = self.config, self.folder, self.plan
        resolved = self._resolve(extending, given_steps)
        steps = resolved.steps
        console.print(
            f"{config.objective_name}: {plan.blueprint.parameters():,} parameters, {steps:,} steps "
            f"of {plan.rows} x {plan.length} tokens ({steps / self.material.epoch:.3g} epochs) "
            f"at a rate of {plan.rate(steps):g}, in "
            f"{resolved.microbatches} microbatches, {self.precision} on {jax.default_backend()} "
            f"({plan.mesh})"
        )
        state, progress = self._restore_or_start()
        hosts.wait_for_all("read")
        if hosts.is_leader():
            folder.result_file.unlink(missing_ok=True)
            folder.write_config(config, resolved)
            self.serialized_tokenizer.write_files(folder.path)
            write_task_record(folder.path, self.material)
            self.checkpoints.prune(progress.best_step)
        hosts.wait_for_all("written")
        remedy = "Name one that they all share."
        hosts.require_same("their run folder", appears(folder.config_file), remedy)

        schedule = Schedule.of(config.optimizer, steps, resolved.warmup_steps, plan.rate(steps))
        progress.train_seconds += time.perf_counter() - self.started
        Loop(
            config,
            self.stepper,
            schedule,
            steps,
            self.material,
            folder,
            self.checkpoints,
            progress,
            watch,
            plan.seconds_at_peak,
        ).run(state, stop)
        result = self._result(progress, steps)
        if progress.step == steps:
            result |= self.material.conclude(
                plan.blueprint,
                lambda: StoredRun(folder.path).weights(best=True, mesh=plan.mesh.build())[0],
            )
            if hosts.is_leader():
                write_json(folder.result_file, result)
        hosts.wait_for_all("ended")
        if progress.step < steps and not stop:
            raise Stopped("Another process of this run was stopped. Start them all again to go on.")
        if progress.divergence:
            raise diagnosis.create_divergence_error(folder, progress.divergence)
        return result

    def _resolve(self, extending: bool, given_steps: int | None) -> Resolved:
        earlier = self.earlier
        steps = earlier.steps if earlier and not extending else given_steps or self.plan.steps()
        steps = steps or self.plan.steps(self._time_a_step()) or 1
        if extending and len(self.plan.objective.turns.phases) > 1:
            raise PretraxError(
                "This run's phases are shares of its budget, so it cannot be extended. "
                f"{resuming.REMEDY}"
            )
        if earlier and extending and steps <= earlier.steps:
            raise PretraxError(
                f"The new budget comes to {steps:,} steps, and {self.folder.path} already has "
                f"{earlier.steps:,}. --extend needs a larger one."
            )
        objective = self.plan.objective
        if 0 in (taken := objective.turns.taken(steps, steps)):
            raise PretraxError(
                f"In {steps:,} steps, the part {list(objective.parts)[taken.index(0)]} would have "
                "none. Raise the budget, or its weight."
            )
        return Resolved(
            steps=steps,
            warmup_steps=earlier.warmup_steps if earlier else self._warmup(steps),
            microbatches=self.stepper.microbatches,
            precision=self.precision,
            tokenizer_sha256=self.serialized_tokenizer.compute_sha256(),
            text=self.material.fingerprints(),
            initial_weights=self.initial_weights,
            columns=list(self.material.columns) if self.material.columns else None,
        )

    def _warmup(self, steps: int) -> int:
        warmup = warmup_steps(self.config.optimizer, steps)
        if warmup >= steps and self.config.optimizer.warmup >= 1:
            raise PretraxError(
                f"optimizer.warmup={warmup} steps would outlast the run's {steps}. "
                "Lower it, or give it as a share of the budget, such as 0.05."
            )
        return min(warmup, steps - 1)

    def _time_a_step(self) -> float:
        """On a state that is thrown away, so the run is the same as one given its steps."""
        stepper, state, medians = self.stepper, self.stepper.initialize(self.seed), []
        schedule = Schedule.of(self.config.optimizer, steps=1, warmup=10**6, peak=1e-3)
        for part in stepper.parts:
            durations = []
            for rows in self.material.batches(0, 1 + TRIAL_STEPS, stepper.own_rows(), part):
                rows, started = stepper.spread(rows), time.perf_counter()
                state, _ = jax.block_until_ready(
                    stepper.step(state, rows, self.seed, schedule, part)
                )
                durations.append(time.perf_counter() - started)
            medians.append(statistics.median(durations[1:]))
        return hosts.from_leader(
            lambda: statistics.fmean(medians, stepper.objective.turns.shares())
        )

    def _restore_or_start(self) -> tuple[State, Progress]:
        if restored := self.checkpoints.restore(self.stepper.abstract_state._asdict()):
            parts, progress = restored
            console.print(f"Resuming from step {progress['step']}.")
            return State(**parts), Progress(**progress)
        source, wanted = self.material.source, self.stepper.abstract_state.weights
        state = self.stepper.initialize(self.seed, source and warm_start(source, wanted))
        if self.vectors:
            state = state._replace(weights=self.vectors.put_into(state.weights))
        return state, Progress()

    def _result(self, progress: Progress, budget: int) -> dict[str, Any]:
        counted = asdict(progress)
        steps, validation = counted.pop("step"), counted.pop("validation")
        del counted["least_cost"]
        if len(parts := self.stepper.parts) > 1:
            counted["parts"] = dict(
                zip(parts, self.plan.objective.turns.taken(steps, budget), strict=True)
            )
        return {
            "objective": self.config.objective_name,
            **validation,
            **self.plan.count_costs(steps, budget),
            **counted,
            "lr": self.plan.rate(steps),
            "attention": sorted(self.stepper.kernels),
            "parameters": self.plan.blueprint.parameters("backbone."),
            "parameters_with_heads": self.plan.blueprint.parameters(),
        }
