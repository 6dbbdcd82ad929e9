"""Whether a run diverged or overfitted. Training, sweeps and comparisons share these rules.

Both rest on the probe loss: the loss on the run's first training batches, always with the same
corruption and without dropout. Unlike a step's loss it has no sampling noise, and unlike the
validation loss it does not rise when the model overfits.
"""

import math
from typing import Any, NamedTuple

from pretrax.errors import Diverged
from pretrax.training.run_folder import RunFolder

Result = dict[str, Any]

DIVERGENCE_FILE = "divergence.txt"
"""Holds the reason, in a run directory whose training stopped at a non-finite number."""
DIVERGENCE_REMEDY = "Lower optimizer.lr or lengthen optimizer.warmup, in a new run directory."
MIN_SETTLED_STEPS = 20
"""A shorter run may end inside the overshoot of its first updates."""


class Margin(NamedTuple):
    relative: float
    absolute: float

    def is_exceeded(self, reference_loss: float, loss: float) -> bool:
        return loss - reference_loss > max(self.relative * abs(reference_loss), self.absolute)


ABOVE_UNTRAINED = Margin(relative=0.05, absolute=0.25)
ABOVE_LOWEST = Margin(relative=0.5, absolute=1.0)
"""Wide enough for the rise that a new warm-up causes in trained weights."""
ABOVE_BEST_VALIDATION = Margin(relative=0.002, absolute=0.0)


def judge_losses(
    lowest_loss: float, final_loss: float, untrained_loss: float | None, steps: int
) -> str | None:
    """Return why a run of `steps` has diverged, or None. A warm start has no `untrained_loss`."""
    if (
        untrained_loss is not None
        and steps >= MIN_SETTLED_STEPS
        and ABOVE_UNTRAINED.is_exceeded(untrained_loss, final_loss)
    ):
        return f"The training loss rose from {untrained_loss:.3g} to {final_loss:.3g}."
    if ABOVE_LOWEST.is_exceeded(lowest_loss, final_loss):
        return f"The training loss rose from {lowest_loss:.3g} to {final_loss:.3g}."
    return None


def find_divergence(run: RunFolder) -> str | None:
    """Return why the run in `run` has diverged, or None."""
    result = run.result()
    if result is None:
        reason_file = run.path / DIVERGENCE_FILE
        return reason_file.read_text(encoding="utf-8") if reason_file.exists() else None
    if "initial" in result.get("probe", {}):
        return result["divergence"]
    return _judge_log(run, result)


def _judge_log(run: RunFolder, result: Result) -> str | None:
    """Judge a run that has no initial probe loss by its first logged loss."""
    first_record = next(run.logged(), None)
    if first_record is None or result["valid_loss"] is None:
        return None
    for part in result.get("parts", ()):
        is_main_part = result[f"valid_{part}_loss"] == result["valid_loss"]
        if not is_main_part and f"{part}_loss" in first_record:
            return None
    first_loss = first_record["loss"]
    final_loss = min(result["valid_loss"], result["loss"])
    untrained_loss = None if run.read()[0]["train"]["init_from"] else first_loss
    return judge_losses(first_loss, final_loss, untrained_loss, result["steps"])


def require_no_divergence(run: RunFolder) -> None:
    if reason := find_divergence(run):
        raise create_divergence_error(run, reason)


def create_divergence_error(run: RunFolder, reason: str) -> Diverged:
    return Diverged(f"{reason} The run in {run.path} has diverged. {DIVERGENCE_REMEDY}")


def is_fine_tuned(result: Result) -> bool:
    return "steps_per_epoch" in result


def select_step(result: Result) -> int:
    """Return the step whose checkpoint stands for a finished run in a comparison.

    That is the step with the best validation for fine-tuning or after overfitting, else the last.
    """
    best_step = result.get("best_step") or result["steps"]
    if best_step == result["steps"] or "steps_per_epoch" in result or _has_overfitted(result):
        return best_step
    return result["steps"]


def _has_overfitted(result: Result) -> bool:
    if (result.get("epochs") or math.inf) <= 1:
        return False
    if not ABOVE_BEST_VALIDATION.is_exceeded(result["best_valid_loss"], result["valid_loss"]):
        return False
    # RTD's loss rises when its generator improves, and then so does its probe loss.
    probe = result.get("probe", {})
    if "at_best_step" not in probe:  # format 1
        return not any(key.endswith("discriminator_loss") for key in result)
    return probe["latest"] <= probe["at_best_step"]


def describe_overfitting(result: Result) -> str | None:
    """Return a sentence for a pretraining run whose last checkpoint is not the selected one."""
    step = select_step(result)
    if step == result["steps"] or is_fine_tuned(result):
        return None
    return (
        f"The run overfitted: its validation loss rose from {result['best_valid_loss']:.4f} at "
        f"step {step:,} to {result['valid_loss']:.4f} at step {result['steps']:,}. "
        f"Give evaluate or export --best, or pretrax.load best=True, to use step {step:,}."
    )


def describe_last_checkpoint(run: RunFolder) -> str | None:
    """Return why the last checkpoint of `run` should not be used, or None."""
    if reason := find_divergence(run):
        return f"The run has diverged. {reason}"
    result = run.result()
    return describe_overfitting(result) if result else None
