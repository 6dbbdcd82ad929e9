"""The run folder of weights that no step has made: those that are counted, or imported."""

from dataclasses import asdict
from typing import Any

from tokenizers import Tokenizer

from pretrax.data.serialized_tokenizer import SerializedTokenizer
from pretrax.files import write_text
from pretrax.training.checkpoints import Checkpoints
from pretrax.training.config import Config
from pretrax.training.loop import Progress
from pretrax.training.run_folder import Resolved, RunFolder


def save_step_zero(
    folder: RunFolder,
    config: Config,
    tokenizer: Tokenizer,
    weights: dict[str, Any],
    fingerprints: dict[str, Any],
    imported_from: str | None = None,
    revision: str | None = None,
) -> None:
    serialized = SerializedTokenizer.from_tokenizer(tokenizer)
    checkpoints = Checkpoints(folder.checkpoints)
    fingerprint = serialized.compute_sha256()
    resolved = Resolved(
        0, 0, 1, "float32", fingerprint, fingerprints, None, imported_from, revision=revision
    )
    folder.write_config(config, resolved)
    serialized.write_files(folder.path)
    write_text(folder.metrics_file, "")
    checkpoints.prune(None)
    checkpoints.save(0, {"weights": weights}, asdict(Progress()), best=None)
    checkpoints.wait()
