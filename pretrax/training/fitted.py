"""The run of a method that is fitted to its text in one go. Its folder is like any other."""

import time
from typing import Any

from pretrax.errors import PretraxError
from pretrax.files import write_json
from pretrax.objectives.baselines.counts import Counted
from pretrax.training import hosts
from pretrax.training.checkpoints import Checkpoints
from pretrax.training.config import Config
from pretrax.training.inputs import Inputs
from pretrax.training.run_folder import RunFolder
from pretrax.training.step_zero import save_step_zero


def fit(config: Config, inputs: Inputs, folder: RunFolder) -> dict[str, Any]:
    objective, started = config.build_objective(inputs.vocabulary), time.perf_counter()
    assert isinstance(objective, Counted)
    if hosts.are_several():
        raise PretraxError("Counts are fitted in one process. Start only one.")
    with folder.locked():
        weights = objective.fit(inputs.corpus.train, config.train.seed)
        if not Checkpoints(folder.checkpoints).steps():  # or it was killed just before its result
            save_step_zero(folder, config, inputs.tokenizer, weights, inputs.fingerprints())
        parameters = sum(table.size for table in weights.values())
        result = {
            "objective": config.objective_name,
            "valid_loss": None,
            **dict.fromkeys(("steps", "tokens", "flops", "optimizer_flops"), 0),
            "targets": {},
            "train_seconds": time.perf_counter() - started,
            **dict.fromkeys(("parameters", "parameters_with_heads"), parameters),
            "data": inputs.corpus.summary(),
        }
        write_json(folder.result_file, result)
    return result
