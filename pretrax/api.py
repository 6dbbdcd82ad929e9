"""The Python API. Each call raises PretraxError on input that the user can mend.

`trust_code` allows the code of a run directory to execute, though this user did not train it.

The studies are imported late, which lets every other command start sooner.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pretrax.configs.loading import get_config
from pretrax.data.settings import DataSettings
from pretrax.data.spool import texts as texts
from pretrax.data.tasks.options import TaskOptions
from pretrax.errors import PretraxError, suggest
from pretrax.evaluation import predicting
from pretrax.evaluation.finetuning import FineTuning
from pretrax.evaluation.pretrained import Pretrained
from pretrax.evaluation.translation import read_sources, translation_scores
from pretrax.evaluation.yardsticks import Evaluation
from pretrax.exchange.exporting import export as export
from pretrax.exchange.importing import import_model as import_model
from pretrax.exchange.matching import export_note, task_settings
from pretrax.files import local_path
from pretrax.models.devices import Device
from pretrax.objectives import Objective
from pretrax.terminal import console
from pretrax.training import advice, hosts, planning, session
from pretrax.training.config import Config
from pretrax.training.inputs import Inputs
from pretrax.training.stored import StoredRun
from pretrax.training.training_text import TrainingText
from pretrax.user_code.trust import allow_stored_code

type AnyConfig = ConfigDict | dict[str, dict[str, Any]] | str | Path
type AnySweep = ConfigDict | Mapping[str, Any] | str | Path
type Paths = str | Path | Sequence[str | Path]


def checked(config: AnyConfig) -> Config:
    return Config.parse(get_config(config) if isinstance(config, str | Path) else config)


def train(
    config: AnyConfig,
    workdir: str | Path,
    *,
    extend: bool = False,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Starts or resumes the run in `workdir`, and returns its result.

    `extend` lets a larger budget than the stored one go on with the same run. The last three
    join several processes, which Slurm and TPU pods do by themselves.
    """
    hosts.connect(coordinator, processes, process_id)
    with allow_stored_code(trust_code):
        parsed = checked(config)
        return session.train(parsed, workdir, partial(Inputs, parsed), _announce, extend)


def _announce(objective: Objective) -> None:
    console.print(export_note(objective))


def plan(
    config: AnyConfig,
    *,
    device: str | None = None,
    devices: int | None = None,
    compile: bool = False,
    dump_hlo: str | Path | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Parameters, FLOPs, memory and whether it fits. Reads no corpus and allocates nothing.

    By default it plans for this machine. `device` names another kind, and `devices` how many.
    `compile` runs XLA's GPU compiler for `device`, which need not be present, and adds the entry
    "compiled". `dump_hlo` names a file for the optimized HLO.
    """
    if dump_hlo is not None and not compile:
        raise PretraxError("--dump-hlo writes the compiled step. Add --compile.")
    if compile and not device:
        raise PretraxError("--compile needs a device to compile for. Add --device h100.")
    if devices is not None and devices < 1:
        raise PretraxError("Give 1 or more devices.")
    kind, count = (Device.named(device), devices or 1) if device else (None, devices)
    with allow_stored_code(trust_code):
        planned = planning.plan_without_text(checked(config), kind, count)
    if devices and planned.mesh.size != devices:
        raise PretraxError(
            f"The mesh ({planned.mesh}) takes {planned.mesh.size} devices, not {devices}. "
            "Change mesh.data, mesh.fsdp or mesh.tensor."
        )
    if compile:
        from pretrax.training.compiled_plan import report_compiled

        report = report_compiled(planned, None if dump_hlo is None else local_path(dump_hlo))
        return report | {"export": export_note(planned.objective.main)}
    fits = planned.fits(planned.microbatches)
    verdict = {"fits": fits, "advice": None if fits else advice.least_change(planned)}
    return planned.summary() | verdict | {"export": export_note(planned.objective.main)}


def load(
    run: str | Path,
    *,
    best: bool = False,
    batch_tokens: int | None = None,
    part: str | None = None,
    devices: int | None = None,
    trust_code: bool = False,
) -> Pretrained:
    """The run's latest weights, or those with its lowest validation loss.

    A fine-tuned run gives its best epoch. `batch_tokens` changes speed and memory, and no result.
    `part` names the objective that a mixture is used as. `devices` is the number of local devices
    to use, by default all.
    """
    with allow_stored_code(trust_code):
        return Pretrained(run, best, batch_tokens, part=part, device_count=devices)


def _loaded(run: str | Path | Pretrained, trust_code: bool) -> Pretrained:
    return run if isinstance(run, Pretrained) else load(run, trust_code=trust_code)


def evaluate(
    run: str | Path | Pretrained, tasks: Paths = (), *, trust_code: bool = False, **options: Any
) -> list[dict[str, Any]]:
    """Scores on task files or folders; by default on likelihood, word_order and retrieval.

    The options are the fields of `Evaluation`.
    """
    known = [field.name for field in dataclasses.fields(Evaluation)[1:]]
    for name in options.keys() - known:
        raise PretraxError(f"evaluate has no option {name}. {suggest(name, known)}")
    return Evaluation(_loaded(run, trust_code), **options).scores(_several(tasks))


def finetune(
    run: str | Path,
    task: str | Path,
    workdir: str | Path,
    overrides: Mapping[str, Any] = {},
    *,
    epochs: int = 3,
    part: str | None = None,
    columns: Mapping[str, str] = {},
    encoding: str = "utf-8",
    format: str | None = None,
    header: bool | None = None,
    unlabelled: str | int | Sequence[str | int] | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Start or resume fine-tuning in `workdir`. The result has the "dev" and "test" scores.

    `format`, `header` and `unlabelled` are as in `TaskOptions`.
    """
    source = StoredRun(run, part, trust_code)
    options = TaskOptions(format, header, unlabelled)
    material = FineTuning(
        source, task, epochs, columns, encoding, overrides, task_settings, options, workdir
    )
    return material.train(workdir, _announce)


def predict(
    run: str | Path | Pretrained,
    file: str | Path,
    *,
    columns: Mapping[str, str] = {},
    encoding: str = "utf-8",
    format: str | None = None,
    header: bool | None = None,
    tokens: int = 100,
    trust_code: bool = False,
) -> list[dict[str, Any]]:
    """The file's rows, each with a fine-tuned run's "prediction". `tokens` limits a response."""
    options = TaskOptions(format, header)
    return predicting.predict(_loaded(run, trust_code), file, columns, encoding, tokens, options)


def translate(
    run: str | Path | Pretrained,
    file: str | Path,
    *,
    reference: str | Path | None = None,
    columns: str | tuple[str, str] | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    beams: int = 4,
    length_penalty: float = 1.0,
    tokens: int | None = None,
    prefix: str = "",
    trust_code: bool = False,
) -> dict[str, Any]:
    """The "texts" for a file's sources and, if there are references, their "scores".

    References are a table's second column, or the lines of `reference`. The last four are
    as for a loaded model's `translate`.
    """
    model = _loaded(run, trust_code)
    reading = {"parallel": columns or True, "encoding": encoding, "header": header}
    files = local_path(file), local_path(reference) if reference else None
    sources, references = read_sources(*files, DataSettings.parse("data", reading), model.columns)
    written = model.translate(sources, beams, length_penalty, tokens, prefix)
    pairs = [pair for pair in zip(written, references or (), strict=False) if pair[1]]
    scores = []
    if references and pairs:
        scored_pairs = (pair for pair in zip(sources, references, strict=False) if pair[1])
        overlap = TrainingText(model.stored.folder).measure_pairs(scored_pairs)
        scores = translation_scores(*zip(*pairs, strict=True), **overlap)
    return {"texts": written, "scores": [score.plain() for score in scores]}


def sweep(
    config: AnySweep,
    workdir: str | Path,
    overrides: Mapping[str, Any] = {},
    *,
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Starts or resumes a sweep, writes its report.html, and returns what `compare` does.

    `workers` runs go at once. With `slurm`, a dict of sbatch's options, they go to Slurm.
    """
    from pretrax.studies import sweeping

    with allow_stored_code(trust_code):
        sweeping.run_sweep(config, workdir, overrides, workers, slurm)
        return compare(workdir, out=Path(workdir) / "report.html", overwrite=True)


def plan_sweep(
    config: AnySweep, overrides: Mapping[str, Any] = {}, *, trust_code: bool = False
) -> dict[str, Any]:
    """The arms, their steps and their cost. Reads no corpus and writes nothing."""
    from pretrax.studies import sweeping

    with allow_stored_code(trust_code):
        return sweeping.estimate(config, overrides)


def compare(
    runs: Paths,
    tasks: Paths = (),
    *,
    text: str | Path | None = None,
    out: Paths = (),
    overwrite: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Compares sweeps or run folders. The ending of each file in `out` chooses its format."""
    from pretrax.studies import comparing

    with allow_stored_code(trust_code):
        return comparing.compare(_several(runs), _several(tasks), text, _several(out), overwrite)


def _several(paths: Paths) -> Sequence[str | Path]:
    return [paths] if isinstance(paths, str | Path) else list(paths)
