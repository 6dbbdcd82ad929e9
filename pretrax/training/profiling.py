"""A trace for TensorBoard's profiler."""

import contextlib
from typing import Any

import jax

from pretrax.training.run_folder import RunFolder


class Profile:
    """Of some steps, after those that compile and warm up."""

    def __init__(self, folder: RunFolder, first_step: int, steps: int) -> None:
        self.folder, self.steps = folder, range(first_step + 3, first_step + 3 + steps)
        self.tracing = contextlib.ExitStack()

    def before(self, step: int, state: Any) -> None:
        if self.steps and step in (self.steps.start, self.steps.stop):
            jax.block_until_ready(state)
            self.close()
            if step in self.steps:
                self.tracing.enter_context(jax.profiler.trace(str(self.folder.tensorboard)))

    def close(self) -> None:
        self.tracing.close()
