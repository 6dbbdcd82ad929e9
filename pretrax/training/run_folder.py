"""The run folder: all that a run leaves behind, and all that later commands read."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from pretrax.data.serialized_tokenizer import SerializedTokenizer
from pretrax.errors import PretraxError
from pretrax.files import (
    as_written,
    in_bucket,
    is_empty,
    local_or_bucket,
    locked,
    read_versioned,
    write_json,
)
from pretrax.training.config import Config
from pretrax.training.stored_code import fingerprint_code, fingerprint_setting_files, write_snapshot
from pretrax.training.stored_paths import make_paths_absolute, relocate_paths

FORMAT = 2
BEFORE_THEY_WERE_SETTINGS = {"momentum": 0.95, "muon_scale": "longer_side"}
"""What a run that stores neither was trained with."""
MISTAKEN_FOR_RUNS = {
    "sweep.json": "It holds a sweep: name one of its runs/ARM/RUN, or use pretrax compare.",
    "forward.stablehlo": "It holds a portable bundle: name the run that it came from.",
    "model.safetensors": "It holds a Transformers model: pretrax import makes a run of it.",
}


@dataclass(frozen=True)
class Resolved:
    """What was worked out when the run began. Resuming reuses it, or checks against it."""

    steps: int
    warmup_steps: int
    microbatches: int
    precision: str
    tokenizer_sha256: str
    text: dict[str, Any]
    """Fingerprints of the token stores, by the setting that names their source."""
    objective_sha256: str | None = None
    """Of a user's objective and its dependencies, without comments. Format 1 omits the latter."""
    imported_from: str | None = None
    columns: list[str] | None = None
    """Of parallel text in tables: the source's and the target's."""
    revision: str | None = None
    """The hub commit of an imported model."""
    initial_weights: str | None = None
    """The fingerprint of `train.init_from` or `train.vectors`."""
    code: list[str] = field(default_factory=list)
    """The digest of each user's objective that is copied into code/. Format 1 has no copy."""
    is_code_relocatable: bool = True
    """If not, the original files execute, provided that they still have `objective_sha256`."""
    setting_files: dict[str, str] = field(default_factory=dict)
    """The hashes of the files that those objectives' settings name."""
    directory: str | None = None
    """The run directory's path when this was written."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = local_or_bucket(path)
        self.config_file = self.path / "config.json"
        self.tokenizer_file = self.path / "tokenizer.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.result_file = self.path / "result.json"
        self.verbatim_file = self.path / "verbatim.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self.scores = self.path / "scores"
        self.tensorboard = self.path / "tensorboard"

    def is_new(self) -> bool:
        """Whether it is missing or empty. Otherwise `read` says whether it holds a run."""
        return is_empty(self.path)

    def read(self) -> tuple[dict[str, dict[str, Any]], Resolved]:
        """The stored settings by group, and what was resolved from them."""
        if not self.path.is_dir():
            raise PretraxError(f"There is no run folder {self.path}. Check the path.")
        others = (said for sign, said in MISTAKEN_FOR_RUNS.items() if (self.path / sign).exists())
        remedy = next(others, "Name a run's folder or, to train, a new or empty one.")
        stored = read_versioned(self.config_file, "pretrax_format", FORMAT, "run", remedy)
        with as_written(self.config_file):
            resolved = Resolved(**stored.pop("resolved"))
            stored["optimizer"] = BEFORE_THEY_WERE_SETTINGS | stored["optimizer"]
            is_local = not in_bucket(self.path)
            if is_local and resolved.directory not in (None, str(self.path.absolute())):
                stored = relocate_paths(stored, str(resolved.directory), self.path.absolute())
        return stored, resolved

    def tokenizer(self) -> Tokenizer:
        serialized = SerializedTokenizer.read_files(self.path)
        if serialized.compute_sha256() != self.read()[1].tokenizer_sha256:
            raise PretraxError(
                f"{self.tokenizer_file}, with any tokenizer_metadata.json, is not the tokenizer "
                "that this run was trained with. Put the originals back."
            )
        return serialized.to_tokenizer()

    def result(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        with as_written(self.result_file):
            return json.loads(self.result_file.read_bytes()) if self.result_file.exists() else None

    def logged(self) -> Iterator[dict[str, Any]]:
        """The lines of metrics.jsonl, but for one that is still being written."""
        if self.metrics_file.exists():
            with as_written(self.metrics_file), self.metrics_file.open("rb") as file:
                yield from (json.loads(line) for line in file if line.endswith(b"}\n"))

    def last_logged_step(self) -> int:
        with suppress(OSError, ValueError, IndexError), self.metrics_file.open("rb") as file:
            file.seek(max(0, self.metrics_file.stat().st_size - 8192))
            return json.loads(file.readlines()[-1])["step"]
        return 0

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path, "training")

    def write_config(self, config: Config, resolved: Resolved) -> None:
        """Write `config` with absolute paths, and a copy of the user's code that it executed."""
        snapshots = config.list_snapshots()
        resolved = replace(
            resolved,
            objective_sha256=fingerprint_code(snapshots),
            code=[snapshot.digest for snapshot in snapshots],
            is_code_relocatable=all(snapshot.is_relocatable for snapshot in snapshots),
            setting_files=fingerprint_setting_files(config.to_dict()),
            directory=None if in_bucket(self.path) else str(self.path.absolute()),
        )
        groups = make_paths_absolute(config.to_dict())
        stored = {"pretrax_format": FORMAT, **groups, "resolved": asdict(resolved)}
        # The config comes first, since a directory with only code/ is neither empty nor a run.
        if self.is_new():
            write_json(self.config_file, stored)
        for snapshot in snapshots:
            write_snapshot(self.path, snapshot)
        write_json(self.config_file, stored)
