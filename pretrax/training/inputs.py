"""What pretraining reads: its corpus, its tokenizer, and the run that it starts from."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from pretrax.data.batches import TrainingBatches, ValidationBatches
from pretrax.data.corpus import COPIES_REMOVED, prepare
from pretrax.data.serialized_tokenizer import SerializedTokenizer
from pretrax.data.tokenizer import vocabulary_of, with_controls
from pretrax.errors import PretraxError
from pretrax.objectives import Row
from pretrax.training import hosts
from pretrax.training.blueprint import Blueprint, Weights
from pretrax.training.checkpoints import Checkpoints
from pretrax.training.config import Config
from pretrax.training.inherited_tokenizer import frame_for_pretraining, load_inherited_tokenizer
from pretrax.training.planning import device_rows
from pretrax.training.run_folder import RunFolder
from pretrax.training.step import Stepper
from pretrax.training.stored import StoredRun
from pretrax.training.training_text import TrainingText


class Inputs:
    """A corpus as `Material`."""

    def __init__(
        self, config: Config, folder: RunFolder | None = None, remove_copies: bool = True
    ) -> None:
        """`folder` holds an earlier part of this run. Weights always bring their own tokenizer."""
        train = config.train
        self.shape = train.batch_size, config.data.length
        device_rows(config, train.batch_size)  # before the long work
        begun = folder is not None and Checkpoints(folder.checkpoints).steps()
        if folder and begun:  # one that began with copies of held-out text keeps them
            remove_copies = COPIES_REMOVED in folder.read()[1].text
        self.source = StoredRun(train.init_from) if train.init_from and not begun else None
        owner = folder if begun else self.source and self.source.folder
        inherited = None
        if owner:
            inherited = load_inherited_tokenizer(owner, config.data.tokenizer)
        elif hosts.are_several():  # training one twice may give two
            files = hosts.from_leader(
                lambda: SerializedTokenizer.from_tokenizer(
                    prepare(config.data, remove_copies=remove_copies).tokenizer
                )
            )
            inherited = SerializedTokenizer(*files).to_tokenizer()
        self.corpus = corpus = prepare(config.data, inherited, remove_copies)
        self._init_from = train.init_from
        self.columns = corpus.columns

        tokenizer = with_controls(corpus.tokenizer, *config.controls)
        self.vocabulary = vocabulary_of(tokenizer)
        objective = config.build_objective(self.vocabulary)
        self.tokenizer = frame_for_pretraining(tokenizer, objective.main, self.source)
        self.training, self.validation = {}, {}
        for number, (label, part) in enumerate(objective.parts.items()):
            # With one seed, parts that share a layout would read the same rows in turn.
            layout, rows, seed = part.layout(), train.batch_size, train.seed + (number << 32)
            self.training[label] = TrainingBatches(corpus.train, layout, rows, seed)
            valid = corpus.train[0][0] if layout.counts_text else corpus.valid
            self.validation[label] = ValidationBatches(valid, layout, rows, train.valid_tokens)
        epochs = [sum(each.counts) / train.batch_size for each in self.training.values()]
        self.epoch = statistics.harmonic_mean(epochs, objective.turns.shares())

    def describe(self) -> str:
        lines = [self.corpus.describe()]
        if overlap := self._inherited_overlap.get("training_overlap"):
            lines.append(f"Overlap of valid with the text of train.init_from: {overlap:.2%}.")
        if reason := self._inherited_overlap.get("training_overlap_unknown"):
            lines.append(f"Overlap of valid with the text of train.init_from: unknown. {reason}")
        return "\n".join(lines)

    @cached_property
    def _inherited_overlap(self) -> dict[str, Any]:
        """The overlap of the validation text with the text that the initial weights trained on."""
        if not self._init_from:
            return {}
        training_text = TrainingText(RunFolder(self._init_from))
        return training_text.measure_overlap(self.corpus.partition.select("valid"))

    def fingerprints(self) -> dict[str, Any]:
        return self.corpus.get_fingerprints()

    def batches(self, start: int, stop: int, places: Sequence[int], part: str) -> Iterator[Row]:
        return self.training[part].between(start, stop, places)

    def validate(self, stepper: Stepper, weights: Weights) -> tuple[dict[str, Any], float]:
        """Each part's figures, and the main part's loss."""
        report: dict[str, Any] = {}
        for label, part in stepper.objective.parts.items():
            totals = stepper.validate(weights, self.validation[label], label)
            if not any(totals.counts.values()):
                raise PretraxError(
                    "The validation text holds nothing to predict, only unknown or special tokens. "
                    "Check data.valid and data.tokenizer."
                )
            figures = totals.report(part, label)
            report = report | figures if part is stepper.objective.main else figures | report
        return report, report["loss"]

    def conclude(self, blueprint: Blueprint, best: Callable[[], Weights]) -> dict[str, Any]:
        summary = self.corpus.summary()
        if self._inherited_overlap:
            summary["valid"]["init_from"] = self._inherited_overlap
        return {"data": summary}
