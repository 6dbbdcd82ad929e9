"""What a config comes to on some devices: its mesh, microbatches, steps, FLOPs and memory."""

import bisect
import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from pretrax.data.tokenizer import (
    add_special_tokens,
    planned_vocabulary,
    vocabulary_of,
    with_controls,
)
from pretrax.data.vocabulary import Vocabulary
from pretrax.errors import PretraxError
from pretrax.models.devices import Device
from pretrax.objectives.baselines.counts import Counted
from pretrax.training import costs
from pretrax.training.blueprint import Blueprint
from pretrax.training.config import Config
from pretrax.training.memory import Footprint, state_bytes
from pretrax.training.mesh import MeshShape
from pretrax.training.optimizers import DECAYED_ROLES, rate_by_rule, rule_of
from pretrax.training.run_folder import RunFolder
from pretrax.training.settings import MOST_STEPS
from pretrax.training.sparse_step import SparseStepper
from pretrax.training.step import Stepper

CPU_MICROBATCH_TOKENS = 1024
"""About this many tokens keep a microbatch's activations in a CPU's cache."""
USABLE_MEMORY = 0.9
"""The rest is for fragmentation, prefetched batches and the libraries' workspaces."""
REMATERIALIZING = ("none", "cheap", "all")


class Plan:
    """Settles each setting that is left to Pretrax. It traces, and allocates nothing."""

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        shape: tuple[int, int] | None = None,
        device: Device | None = None,
        devices: int | None = None,
        epoch: float | None = None,
    ) -> None:
        """`shape` is that of a step's rows, if not the config's. `epoch` is in steps."""
        self.epoch = epoch
        self.config, self.vocabulary, self.device = config, vocabulary, device or Device.here()
        self.rows, self.length = shape or (config.train.batch_size, config.data.length)
        self.tokens_per_step = self.rows * self.length
        self.usable_bytes = USABLE_MEMORY * self.device.memory
        model = config.model
        settled = config.with_model(
            precision=self.device.precision if model.precision == "auto" else model.precision,
            attention=self.device.kernel if model.attention == "auto" else model.attention,
            logits_at_once=model.logits_at_once
            or self.device.choose_logit_limit(self.length * vocabulary.size),
        )
        self.objective = replace(settled.build_objective(vocabulary), length=self.length)
        self.blueprint = Blueprint(self.objective)
        self.mesh = self._choose_mesh(MeshShape.of(config.mesh, devices))
        self.rows_per_device = device_rows(config, self.rows, self.mesh)
        self.footprint = Footprint(
            self.blueprint, config.optimizer, self.mesh, self.rows_per_device, self.device.platform
        )
        if model.rematerialize == "auto" and not self._is_far_from_full(self.usable_bytes):
            for policy in REMATERIALIZING:
                self._set_rematerialization(policy)
                if self.fits(config.train.microbatches or self.rows_per_device):
                    break

    def _choose_mesh(self, least: MeshShape) -> MeshShape:
        if self.config.mesh.data or self.config.mesh.fsdp:
            return least
        for mesh in least.with_more_fsdp():
            state = state_bytes(self.blueprint, self.config.optimizer, mesh)
            if sum(state.values()) <= self.device.memory / 2:
                break
        return mesh

    def _is_far_from_full(self, usable_bytes: float) -> bool:
        """By a bound that saves small runs the time of a trace."""
        model, tokens = self.objective.model, self.rows_per_device * self.length
        a_token = model.layers * (
            20 * (model.width + model.inner_width) + 20 * model.heads * self.length
        )
        return 4 * tokens * a_token + 32 * self.blueprint.parameters() < usable_bytes / 4

    def _set_rematerialization(self, policy: str) -> None:
        self.blueprint = self.blueprint.with_model(rematerialize=policy)
        self.objective = self.blueprint.objective
        self.footprint = Footprint(
            self.blueprint,
            self.config.optimizer,
            self.mesh,
            self.rows_per_device,
            self.device.platform,
        )

    def with_rematerialization(self, policy: str) -> Self:
        """Return a copy whose model has `policy`. The config stays as the user gave it."""
        plan = copy.copy(self)
        if policy != self.rematerialization:
            plan._set_rematerialization(policy)
        return plan

    def with_microbatches(self, count: int) -> Self:
        """Return a copy with `count` microbatches. The config stays as the user gave it."""
        plan = copy.copy(self)
        plan.microbatches = count
        return plan

    @property
    def rematerialization(self) -> str:
        return self.objective.model.rematerialize.replace("auto", "none")

    def fits(self, microbatches: int, usable_bytes: float | None = None) -> bool:
        """Return whether the estimate is within `usable_bytes`, by default the device's."""
        if usable_bytes is None:
            usable_bytes = self.usable_bytes
        if self._is_far_from_full(usable_bytes):
            return True
        return self.footprint.total(microbatches) <= usable_bytes

    def allows(self, microbatches: int) -> bool:
        return microbatches >= self.microbatches or self.fits(microbatches)

    def stepper(
        self,
        abstract: bool = False,
        devices: Sequence[jax.Device] | None = None,
    ) -> Stepper:
        kind = SparseStepper if self.config.optimizer.name == "adagrad" else Stepper
        return kind(
            self.blueprint,
            self.config.optimizer,
            self.mesh,
            self.rows,
            self.microbatches,
            abstract,
            self.config.train.deterministic,
            devices,
        )

    @cached_property
    def _flop_counts(self) -> list[costs.StepFlops]:
        parts = self.blueprint.parts.values()
        return [costs.count_step_flops(part, self.config.optimizer, self.rows) for part in parts]

    @property
    def _flops_by_part(self) -> list[float]:
        return [float(count.model) for count in self._flop_counts]

    @property
    def _optimizer_flops_by_part(self) -> list[float]:
        return [float(count.optimizer) for count in self._flop_counts]

    @property
    def flops_per_step(self) -> float:
        return float(np.dot(self._flops_by_part, self.objective.turns.shares()))

    def flops(self, steps: int, of: int | None = None) -> float:
        """Those of a run, or of the first steps of a longer one."""
        return float(np.dot(self._flops_by_part, self.objective.turns.taken(steps, of or steps)))

    def count_costs(self, steps: int, total_steps: int | None = None) -> dict[str, Any]:
        """Return the costs of the first `steps` of `total_steps`. Epochs need a known text."""
        part_steps = self.objective.turns.taken(steps, total_steps or steps)
        epochs = self.config.train.epochs
        if self.epoch:
            epochs = steps / self.epoch
        return {
            "steps": steps,
            "tokens": steps * self.tokens_per_step,
            "flops": self.flops(steps, total_steps),
            "optimizer_flops": float(np.dot(self._optimizer_flops_by_part, part_steps)),
            "epochs": epochs,
        }

    def count_budget_costs(self, steps: int | None) -> dict[str, Any]:
        """Return `count_costs` of a whole run, with None for what needs unknown `steps`."""
        if steps:
            return self.count_costs(steps)
        counts = dict.fromkeys(("steps", "tokens", "flops", "optimizer_flops"), steps)
        return counts | {"epochs": self.config.train.epochs if steps is None else None}

    @property
    def seconds_at_peak(self) -> float | None:
        if self.device.peak is None or self.objective.model.dtype != "bfloat16":
            return None
        return self.flops_per_step / (self.device.peak * self.mesh.size)

    def steps(self, seconds_per_step: float | None = None) -> int | None:
        """None if the budget is in seconds and no step has been timed, or in epochs of no text."""
        train = self.config.train
        if isinstance(self.objective, Counted):
            return 0
        if train.epochs:
            if self.epoch is None:
                return None
            steps = max(1, train.epochs * self.epoch)
        elif train.seconds:
            if seconds_per_step is None:
                return None
            steps = train.seconds / seconds_per_step
        elif train.tokens:
            steps = train.tokens / self.tokens_per_step
        elif train.flops:
            self._require_countable_flops()
            steps = train.flops / self.flops_per_step
        else:
            steps = train.steps
        if not 1 <= round(steps) <= MOST_STEPS:
            raise PretraxError(
                f"The budget comes to {steps:.3g} steps. Change it to give 1 to {MOST_STEPS:,}."
            )
        return round(steps)

    def _require_countable_flops(self) -> None:
        remedy = "Give the budget as train.tokens, train.steps or train.seconds."
        if not all(count.is_static for count in self._flop_counts):
            raise PretraxError(
                f"train.flops cannot be turned into steps: {self.config.objective_name} has matrix "
                "products in a while loop or a conditional, so the data decides its FLOPs. "
                f"{remedy} A loop of fixed length, such as jax.lax.scan, can be counted."
            )
        if not self.flops_per_step:
            raise PretraxError(
                f"train.flops cannot be turned into steps: {self.config.objective_name} has no "
                f"matrix products. {remedy}"
            )

    def rate(self, steps: int) -> float:
        config = self.config
        return config.optimizer.lr or rate_by_rule(config.model.width, self.tokens_per_step, steps)

    @property
    def microbatch_counts(self) -> list[int]:
        """Return the counts that the config allows, in ascending order."""
        if self.config.train.microbatches or self.config.optimizer.name == "adagrad":
            return [self.config.train.microbatches or 1]
        return [n for n in range(1, self.rows_per_device + 1) if self.rows_per_device % n == 0]

    @cached_property
    def microbatches(self) -> int:
        """As set; or the fewest that fit the memory and, on a CPU, suit its cache."""
        rows, model = self.rows_per_device, self.objective.model
        counts = self.microbatch_counts
        if len(counts) == 1:
            return counts[0]
        counts = counts[bisect.bisect(counts, False, hi=len(counts) - 1, key=self.fits) :]
        if self.device.platform != "cpu":
            return counts[0]
        # Each microbatch also adds up a whole gradient, which outweighs a few tokens' activations.
        worthwhile = self.blueprint.parameters() / (16 * model.layers * model.width)
        ideal = max(CPU_MICROBATCH_TOKENS, worthwhile) / self.length
        return min(reversed(counts), key=lambda count: abs(math.log(rows / count / ideal)))

    def summary(self) -> dict[str, Any]:
        steps, config, specs = self.steps(), self.config, self.blueprint.specs
        memory = self.footprint.parts(self.microbatches)
        other_rule = "adamw" if config.optimizer.name == "muon" else config.optimizer.name
        return {
            "objective": config.objective_name,
            "parameters": self.blueprint.parameters("backbone."),
            "parameters_with_heads": self.blueprint.parameters(),
            "vocabulary": self.objective.vocabulary.size,
            "tokens_per_step": self.tokens_per_step,
            "flops_per_step": self.flops_per_step,
            "optimizer_flops_per_step": float(
                np.dot(self._optimizer_flops_by_part, self.objective.turns.shares())
            ),
            **self.count_budget_costs(steps),
            "lr": steps and self.rate(steps),
            "mesh": self.mesh._asdict(),
            "microbatches": self.microbatches,
            "rematerialize": self.rematerialization,
            "attention": sorted(self.footprint.kernels),
            "device": {"name": self.device.name, "bytes": self.device.memory},
            "bytes_per_device": memory | {"total": sum(memory.values())},
            "weights": {
                name: {
                    "shape": spec.shape,
                    "role": spec.role,
                    "rule": "muon" if rule_of(config.optimizer, spec) == "muon" else other_rule,
                    "decayed": spec.role in DECAYED_ROLES,
                }
                for name, spec in specs.items()
            },
        }


def device_rows(config: Config, rows: int, mesh: MeshShape | None = None) -> int:
    """The rows of a step that each device computes."""
    train = config.train
    rows = (mesh or MeshShape.of(config.mesh)).rows_per_device(rows)
    if train.microbatches and rows % train.microbatches:
        raise PretraxError(
            f"train.microbatches={train.microbatches} does not divide the {rows} rows that each "
            "device has in a step. Choose a divisor, or None."
        )
    return rows


def plan_without_text(
    config: Config, device: Device | None = None, devices: int | None = None
) -> Plan:
    """A tokenizer that is yet to be trained counts at `data.vocab_size`."""
    if config.train.init_from:
        tokenizer = RunFolder(config.train.init_from).tokenizer()
        tokenizer = add_special_tokens(tokenizer, config.data.special_tokens)
        vocabulary = vocabulary_of(with_controls(tokenizer, *config.controls))
    else:
        vocabulary = planned_vocabulary(config.data, *config.controls)
    return Plan(config, vocabulary, None, device, devices)
