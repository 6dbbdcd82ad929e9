"""`pretrax finetune`: from a run and a task to a config and the material that the trainer needs."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from pretrax.configs.loading import config_from
from pretrax.data.examples import Example, ExampleRows, pack
from pretrax.data.framing import Frame
from pretrax.data.settings import DataSettings
from pretrax.data.tasks.columns import Columns
from pretrax.data.tasks.files import is_parallel, split_files
from pretrax.data.tasks.items import Item
from pretrax.data.tasks.labels import label_set
from pretrax.data.tasks.options import DEFAULT_OPTIONS, NO_MARKER, TaskOptions
from pretrax.data.tasks.row_hashes import SeenRows
from pretrax.data.tasks.splits import TaskData
from pretrax.data.tokenizer import vocabulary_of
from pretrax.errors import PretraxError
from pretrax.evaluation.predicting import answer, format_row, predict, read_unlabelled, scores_of
from pretrax.evaluation.pretrained import Pretrained
from pretrax.evaluation.reader import SHORTEST_ROW, Reader
from pretrax.evaluation.task_history import (
    DEV_SHARE,
    SPLIT_SETTINGS,
    find_seen_rows,
    fingerprint_encodings,
    measure_overlap,
)
from pretrax.files import absolute, local_path, write_text
from pretrax.objectives import Objective
from pretrax.objectives.encoder_decoder import EncoderDecoder
from pretrax.objectives.tasks import TASKS, TaskObjective
from pretrax.objectives.tasks.base import Encoding
from pretrax.training import hosts, session
from pretrax.training.blueprint import Blueprint, Weights
from pretrax.training.config import Config
from pretrax.training.inherited_tokenizer import frame_for_finetuning
from pretrax.training.mesh import MeshShape
from pretrax.training.resuming import BUDGET
from pretrax.training.run_folder import RunFolder
from pretrax.training.step import Stepper
from pretrax.training.stored import StoredRun
from pretrax.training.task_record import TaskRecord

RESPONSE_TOKENS = 100
"""The most in a response that is predicted for a split without labels."""
RECIPE = {
    "name": "adamw",
    "beta1": 0.9,
    "beta2": 0.999,
    "weight_decay": 0.01,
    "warmup": 0.1,
    "decay_start": 0.0,
}
RATE_TIMES_WIDTH = 4e-5 * 768
"""A narrower model needs a higher rate."""
DERIVED = {
    *(BUDGET - {"train.steps"}),
    *("data.train", "data.tokenizer", "train.init_from", "train.vectors"),
    *(f"objective.{name}" for name in ("name", "labels", "pairs", "framing", "columns")),
}


class FineTuning:
    """A task as `Material`. A step has `train.batch_size` examples, packed into rows."""

    def __init__(
        self,
        source: StoredRun,
        task: str | Path,
        epochs: int,
        columns: Mapping[str, str],
        encoding: str,
        overrides: Mapping[str, Any],
        stock_settings: Callable[[Objective, Any, str], dict[str, Any]],
        options: TaskOptions = DEFAULT_OPTIONS,
        workdir: str | Path | None = None,
    ) -> None:
        """`stock_settings` gives the head that lets a task export to a Transformers class.

        If `workdir` holds a run that began in format 1, that run's rows and splits are kept.
        """
        for key in overrides.keys() & DERIVED:
            raise PretraxError(f"{key} follows from the run, the task and --epochs. Leave it out.")
        if hosts.are_several():
            raise PretraxError("Fine-tuning runs in one process, on its devices. Start only one.")
        if epochs < 1:
            raise PretraxError("Give 1 or more epochs.")
        self.source: StoredRun | None = source
        self.columns: tuple[str, str] | None = None
        if source.objective.own_backbone:
            raise PretraxError(
                f"{source.config.objective_name} is used frozen. Give the task to pretrax evaluate."
            )
        files = _files(task, overrides)
        encoding = overrides.get("data.encoding", encoding)
        if (
            isinstance(source.objective, EncoderDecoder)
            and "train" in files
            and is_parallel(files["train"], columns, encoding, options)
        ):
            raise PretraxError(
                "To tune an encoder-decoder on pairs, use pretrax train with this run as --config "
                "and as train.init_from, objective.name=seq2seq, and the pairs as data.train."
            )
        self.has_format_1_splits = workdir is not None and _has_format_1_splits(RunFolder(workdir))
        if self.has_format_1_splits and options.unlabelled is None:
            options = replace(options, unlabelled=NO_MARKER)
        data = TaskData.read(files, Columns(columns), encoding, options)
        self.data = data.with_dev(DEV_SHARE, group_by_content=not self.has_format_1_splits)
        self.source_folder = source.folder
        self.files = files
        self.options = options
        self._record_rows(source, Columns(preferred=columns), encoding)

        declared = {"special_tokens": overrides.get("data.special_tokens", ())}
        special_tokens = DataSettings.parse("data", declared).special_tokens
        items = self.data.splits["train"]
        framing, self.tokenizer = frame_for_finetuning(source, special_tokens, items)
        self.vocabulary = vocabulary_of(self.tokenizer)
        groups = _groups(source, self.data, files)
        groups["objective"] |= {"framing": framing, "columns": sorted(columns.items())}
        groups["data"]["encoding"] = encoding
        stock_task = "classification" if self.data.kind == "regression" else self.data.kind
        groups["objective"] |= stock_settings(source.objective, stock_task, framing)
        head = overrides.get("objective.head", groups["objective"]["head"])
        groups["model"]["pooler"] = head == "pooler"
        config = Config.parse(config_from(groups, overrides))
        objective = config.build_objective(self.vocabulary)
        assert isinstance(objective, TaskObjective)
        self.objective, frame = objective, Frame(self.tokenizer)
        self.encodings = {s: objective.encode_items(i, frame) for s, i in self.data.splits.items()}
        self.examples = [example for each in self.encodings["train"] for example in each.examples]

        self.epoch: Any = -(-len(self.examples) // config.train.batch_size)
        schedule = {"steps": epochs * self.epoch, "valid_every": self.epoch}
        schedule = {name: n for name, n in schedule.items() if f"train.{name}" not in overrides}
        self.config = replace(config, train=config.train.replace(**schedule))
        self.shape = self._shape()

    def _record_rows(self, source: StoredRun, columns: Columns, encoding: str) -> None:
        """Set `record`, and `scored`: the dev and test rows that the model will not have seen."""
        data = self.data
        inherited = find_seen_rows(source.folder)
        seen = inherited.merge(SeenRows.from_items(data.kind, data.splits["train"]))
        self.scored = {"dev": data.select_scored("dev", seen)}
        seen = seen.merge(SeenRows.from_items(data.kind, (), data.splits["dev"]))
        if "test" in data.splits:
            self.scored["test"] = data.select_scored("test", seen)
        fingerprints = {SPLIT_SETTINGS[s]: _fingerprint_items(i) for s, i in data.splits.items()}
        for split in data.unlabelled_splits:
            _, items = read_unlabelled(
                self.files[split], data.kind, columns, encoding, self.options
            )
            fingerprints[SPLIT_SETTINGS[split]] = _fingerprint_items(items)
        self.record = TaskRecord(
            seen,
            fingerprints,
            unlabelled=self.options.get_markers(),
            has_format_1_splits=self.has_format_1_splits,
            format=self.options.format,
            header=self.options.header,
        )

    def train(self, workdir: str | Path, announce: Callable[[Objective], None]) -> dict[str, Any]:
        """Start or resume the run in `workdir`, then predict each split that has no labels."""
        result = session.train(self.config, workdir, self._check_unchanged, announce)
        for split, name in result.get("predictions", {}).items():
            file = RunFolder(workdir).path / name
            if split in self.data.unlabelled_splits and not file.exists():
                encoding = self.config.data.encoding
                model = Pretrained(workdir)
                rows = predict(
                    model, self.files[split], {}, encoding, RESPONSE_TOKENS, self.options
                )
                write_text(file, "".join(map(format_row, rows)))
        return result

    def _check_unchanged(self, folder: RunFolder | None) -> Self:
        """Return `self`, unless the run in `folder` had other rows.

        Token fingerprints miss a question's other answers, and the splits without labels.
        """
        if folder is None or (earlier := TaskRecord.read(folder.path)) is None:
            return self
        for setting, fingerprint in earlier.fingerprints.items():
            if self.record.fingerprints.get(setting, fingerprint) != fingerprint:
                raise PretraxError(
                    f"{setting} is not the text that {folder.path} was trained with. "
                    "Restore the file to resume, or name a new directory."
                )
        return self

    def _get_scored_rows(self, split: str) -> tuple[list[Item], list[Encoding]]:
        items = self.scored[split].items
        encodings = dict(zip(self.data.splits[split], self.encodings[split], strict=True))
        return items, [encodings[item] for item in items]

    def _members(self, step: int) -> list[Example]:
        (epoch, place), train = divmod(step, self.epoch), self.config.train
        order = _order(len(self.examples), train.seed, epoch)
        return [self.examples[i] for i in order[place * train.batch_size :][: train.batch_size]]

    def _shape(self) -> tuple[int, int]:
        """The least that holds every step, so that the step compiles once."""
        train, mesh = self.config.train, MeshShape.of(self.config.mesh)
        longest = max(len(example.tokens) for example in self.examples)
        length = max(SHORTEST_ROW, -(-longest // 16) * 16)
        sizes = ([len(e.tokens) for e in self._members(step)] for step in range(train.steps))
        rows = max(len(pack(each, length)) for each in sizes)
        multiple = mesh.data * mesh.fsdp * (train.microbatches or 1)
        return -(-rows // multiple) * multiple, length

    def batches(
        self, start: int, stop: int, places: Sequence[int], part: str = ""
    ) -> Iterator[ExampleRows]:
        """One process has every place."""
        for members in map(self._members, range(start, stop)):
            rows = pack([len(example.tokens) for example in members], self.shape[1])
            yield ExampleRows.of([[members[i] for i in row] for row in rows], *self.shape)

    def counts(self) -> dict[str, dict[str, int]]:
        return {
            split: {"rows": len(each), "truncated": sum(e.truncated for e in each)}
            for split, each in self.encodings.items()
        }

    def describe(self) -> str:
        cut = f"cut to {self.objective.length} tokens"
        counts = self.counts().items()
        lines = [f"{s}: {n['rows']:,} rows, {n['truncated']:,} {cut}" for s, n in counts]
        for split, scored in self.scored.items():
            if repeat_count := len(self.data.splits[split]) - len(scored.items):
                lines.append(f"{repeat_count:,} {split} rows repeat seen rows, and are not scored.")
        if self.has_format_1_splits:
            lines.append("This run began in format 1, so it keeps its labels and its dev split.")
        return "\n".join([*self.data.notes, *lines])

    def fingerprints(self) -> dict[str, Any]:
        return {SPLIT_SETTINGS[s]: fingerprint_encodings(e) for s, e in self.encodings.items()}

    def validate(self, stepper: Stepper, weights: Weights) -> tuple[dict[str, Any], float]:
        if self.has_format_1_splits:  # Its earlier epochs were compared on every dev row.
            items = self.data.splits["dev"]
            encodings = self.encodings["dev"]
        else:
            items, encodings = self._get_scored_rows("dev")
        reader = Reader(_convert_to_float32(stepper.blueprint), weights)
        predictions, loss = answer(reader, items, encodings)
        main, *_ = tallies = self.objective.grade(items, predictions)
        report = {"loss": loss, "score": main.value()} | {t.metric: t.value() for t in tallies}
        return report, -main.value() if main.higher_is_better else main.value()

    def conclude(self, blueprint: Blueprint, best: Callable[[], Weights]) -> dict[str, Any]:
        reader = Reader(_convert_to_float32(blueprint), best())
        result: dict[str, Any] = {"data": self.counts(), "steps_per_epoch": self.epoch}
        for split, scored in self.scored.items():
            scores = scores_of(reader, *self._get_scored_rows(split))
            details = measure_overlap(scored, self.data.kind, self.source_folder)
            result[split] = [score.add_details(details).plain() for score in scores]
        if splits := self.data.unlabelled_splits:
            result["predictions"] = {split: f"{split}_predictions.jsonl" for split in splits}
        return result


def _has_format_1_splits(folder: RunFolder) -> bool:
    if record := TaskRecord.read(folder.path):
        return record.has_format_1_splits
    # The session reports a directory that does not hold a run.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(folder.config_file.read_bytes())["pretrax_format"] == 1
    return False


def _fingerprint_items(items: Sequence[Item]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps([item.texts, item.target]).encode())
    return digest.hexdigest()


@lru_cache(maxsize=1)
def _convert_to_float32(blueprint: Blueprint) -> Blueprint:
    """Return `blueprint` in the precision of `evaluate`. The cache prevents recompilation."""
    return blueprint.with_model(precision="float32")


@lru_cache(maxsize=1)
def _order(examples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng((seed, epoch)).permutation(examples)


def _files(task: str | Path, overrides: Mapping[str, Any]) -> dict[str, Path]:
    files = split_files(local_path(task))
    for split, key in {"dev": "data.valid", "test": "data.test"}.items():
        if not isinstance(name := overrides.get(key), str | Path | None):
            raise PretraxError(f"For a task, {key} is one file. Name one.")
        if name:
            files[split] = local_path(name)
        elif key in overrides:
            files.pop(split, None)
    return files


def _groups(source: StoredRun, data: TaskData, files: Mapping[str, Path]) -> dict[str, Any]:
    """The settings before any override."""
    if data.kind not in TASKS:
        raise PretraxError(f"A task of {data.kind} has nothing to train on. Use pretrax evaluate.")
    train, others = data.splits["train"], [v for k, v in data.splits.items() if k != "train"]
    model = source.objective.model
    paths = {split: str(file.resolve()) for split, file in files.items()}
    objective: dict[str, Any] = {"name": data.kind}
    if data.kind in ("classification", "tagging"):
        objective["labels"] = label_set(train, *others)
    if data.kind in ("classification", "regression"):
        objective["pairs"] = len(train[0].texts) == 2
    if data.kind == "spans" and not all(item.target for item in train):
        objective["unanswerable"] = True
    if data.kind == "regression":
        targets = np.array([item.target for item in train])
        centre = 0.0 if source.objective.causal else targets.mean()
        objective |= {"centre": centre, "spread": np.sqrt(np.mean((targets - centre) ** 2)) or 1}
    return {
        "objective": objective,
        "model": dict(model.replace(precision="auto")),
        "data": {
            "train": paths["train"],
            "valid": paths.get("dev"),
            "test": paths.get("test"),
            "length": source.objective.reach,
        },
        "train": {"batch_size": 32, "init_from": str(absolute(source.folder.path))},
        "optimizer": RECIPE | {"lr": RATE_TIMES_WIDTH / model.width},
    }
