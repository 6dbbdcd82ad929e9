"""A run's network, read back from its folder."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from pretrax.data.framing import framed
from pretrax.data.tokenizer import vocabulary_of
from pretrax.errors import PretraxError, suggest
from pretrax.models.sharding import partition
from pretrax.objectives.tasks import TaskObjective
from pretrax.terminal import console, printable
from pretrax.training.blueprint import Blueprint, WeightSpec
from pretrax.training.checkpoints import Checkpoints
from pretrax.training.config import Config
from pretrax.training.diagnosis import describe_last_checkpoint
from pretrax.training.run_corpus import FORMAT_1_READING
from pretrax.training.run_folder import RunFolder
from pretrax.training.runtime import tune_runtime
from pretrax.training.stored_code import locate_code
from pretrax.user_code.trust import allow_stored_code


class StoredRun:
    """A mixture is read as one of its parts: `part`, or else the main one."""

    def __init__(self, path: str | Path, part: str | None = None, trust_code: bool = False) -> None:
        self.folder = RunFolder(path)
        groups, resolved = self.folder.read()
        groups["data"] = FORMAT_1_READING | groups["data"]
        with allow_stored_code(trust_code):
            self.config = Config.parse(locate_code(self.folder, groups, resolved))
        self.tokenizer = self.folder.tokenizer()
        whole = self.config.build_objective(vocabulary_of(self.tokenizer))
        if part and part not in whole.parts:
            remedy = suggest(part, whole.parts) if len(whole.parts) > 1 else "It is no mixture."
            raise PretraxError(f"{self.folder.path} has no part {part}. {remedy}")
        self.objective = whole.parts[part] if part else whole.main
        self.part = next(label for label, each in whole.parts.items() if each is self.objective)
        if part:
            self.tokenizer = framed(self.tokenizer, whole.vocabulary, self.objective.framing)
        self._whole = Blueprint(whole)
        self.blueprint = self._whole if self.objective is whole else Blueprint(self.objective)
        self.fine_tuned = isinstance(self.objective, TaskObjective)

    def weights(self, best: bool = False, mesh: Mesh | None = None) -> tuple[dict[str, Any], int]:
        """Return the latest or the `best` weights, and their step. A fine-tuned run gives its best.

        Each device of `mesh` receives only its shards. Without `mesh`, they are NumPy arrays.
        """
        if mesh is not None:  # these weights are about to be computed with
            tune_runtime()
        targets = {name: _create_target(spec, mesh) for name, spec in self._whole.specs.items()}
        checkpoints = Checkpoints(self.folder.checkpoints)
        restored = checkpoints.restore({"weights": targets})
        if restored is None:
            raise PretraxError(f"{self.folder.path} has no checkpoint yet. Train it first.")
        best_step = restored[1]["best_step"]
        if best and best_step is None:
            raise PretraxError(f"{self.folder.path} has not been validated yet, so none is best.")
        if (best or self.fine_tuned) and best_step not in (None, restored[1]["step"]):
            del restored  # The devices may not have memory for two checkpoints.
            restored = checkpoints.restore({"weights": targets}, best_step)
            assert restored is not None
        elif not best and (warning := describe_last_checkpoint(self.folder)):
            console.print(printable(f"Using step {restored[1]['step']:,} of {self.folder.path}."))
            console.print(warning)
        parts, progress = restored
        return parts["weights"], progress["step"]


def _create_target(spec: WeightSpec, mesh: Mesh | None) -> np.ndarray | jax.ShapeDtypeStruct:
    """Return the restore target of one weight: sharded over `mesh`, or on the host."""
    if mesh is None:
        return np.empty(spec.shape, np.float32)
    return jax.ShapeDtypeStruct(spec.shape, np.float32, sharding=get_weight_sharding(spec, mesh))


def get_weight_sharding(spec: WeightSpec, mesh: Mesh) -> jax.sharding.Sharding:
    """Return the sharding that the axes of `spec` have on `mesh`."""
    if mesh.size == 1:
        return jax.sharding.make_single_device_sharding(mesh.devices.item())
    return jax.NamedSharding(mesh, partition(spec.axes, spec.shape, mesh.shape))
