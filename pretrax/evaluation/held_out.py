"""The text that a run is scored on: what it held out, or what the user names."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pretrax.data.corpus import COPIES_REMOVED, Corpus, prepare, tokenize_split
from pretrax.data.decontamination import remove_all_copies
from pretrax.data.holdout import Split
from pretrax.data.parallel import Pair
from pretrax.data.partition import Partition
from pretrax.data.selection import Selection, read_pairs
from pretrax.data.settings import DataSettings, Names
from pretrax.data.sources import Source
from pretrax.data.spacing import evenly_spaced
from pretrax.data.store import TokenStore
from pretrax.data.survey import Survey
from pretrax.errors import PretraxError
from pretrax.evaluation.pretrained import Pretrained
from pretrax.terminal import console
from pretrax.training.run_corpus import prepare_run_corpus, read_data_settings
from pretrax.training.training_text import TrainingText

MOST_PAIRS = 3000


class ScoredText(NamedTuple):
    store: TokenStore
    selections: tuple[Selection, ...]
    part: str | None
    """The run's own "valid" or "test" part, or None for any other text."""
    split: str
    """The name under which scores are reported."""


@dataclass
class HeldOut:
    """The fields are those of `Evaluation`. Each text comes with the name of its split."""

    model: Pretrained
    text: str | Path | None
    split: str
    apart: bool
    field: str | None
    encoding: str
    format: str | None = None
    header: bool | None = None

    @cached_property
    def store(self) -> tuple[TokenStore, str]:
        store = self._scored_text.store
        if not self._is_halved:
            return store, self._scored_text.split
        return store.half(self.split == "test", self.model.tokenizer.decode), self.split

    @cached_property
    def overlap(self) -> dict[str, Any]:
        """The entries of `Score.details` for a score on `store`."""
        # A finished run has recorded the overlap of its own parts, so its text need not be read.
        summary = (self.model.stored.folder.result() or {}).get("data", {})
        recorded = summary.get(self._scored_text.part, {}).get("training_overlap")
        if recorded is not None and not self.model.config.train.init_from:
            return {"training_overlap": recorded}
        return self.training_text.measure_overlap(self._scored_text.selections)

    def pairs_in(self, names: Names) -> list[Pair]:
        return read_pairs([self._select_files(names, parallel=True)])

    def pairs(self) -> tuple[list[Pair], str]:
        """As they are written: a tokenizer may change a reference. There may be none."""
        data = self.model.config.data
        if self.text is not None:
            return self.pairs_in(str(self.text)), "all"
        if not (data.parallel and data.train):
            return [], self.split
        pairs = read_pairs(self._scored_text.selections)
        if self._is_halved:
            pairs = pairs[self.split == "test" :: 2]
        if len(pairs) > MOST_PAIRS:
            console.print(f"Translating an even sample of {MOST_PAIRS:,} pairs. --text reads all.")
        return [pairs[index] for index in evenly_spaced(len(pairs), MOST_PAIRS)], self.store[1]

    @cached_property
    def training_text(self) -> TrainingText:
        return TrainingText(self.model.stored.folder)

    @property
    def _is_halved(self) -> bool:
        """Whether the validation text is divided between the dev and test splits."""
        return self.apart and self._scored_text.part == "valid" and not self._has_test_part

    @property
    def _has_test_part(self) -> bool:
        data = self.model.config.data
        if data.valid or data.test:
            return bool(data.test)
        return self._corpus.test is not None

    @cached_property
    def _corpus(self) -> Corpus:
        return prepare_run_corpus(self.model.stored.folder)

    @cached_property
    def _scored_text(self) -> ScoredText:
        model = self.model
        if self.text is not None:
            selection = self._select_files(str(self.text), model.objective.reads_pairs)
            store = tokenize_split(selection.split, model.stored.tokenizer)
            return ScoredText(store, (selection,), None, "all")
        resolved = model.stored.folder.read()[1]
        if model.stored.fine_tuned or resolved.imported_from:
            console.print("This run has no text, so the built-in corpus stands in. See --text.")
            corpus = prepare(DataSettings(), model.stored.tokenizer)
            part = "test" if self.split == "test" else "valid"
            return ScoredText(
                getattr(corpus, part), corpus.partition.select(part), None, self.split
            )
        try:
            return self._read_own_part(resolved.text)
        except PretraxError as error:
            raise PretraxError(f"{error} Or name other text with --text.") from None

    def _read_own_part(self, fingerprints: dict[str, Any]) -> ScoredText:
        """Return the run's test or validation part, after checking it against `fingerprints`."""
        data = self.model.config.data
        part = "test" if self.split == "test" and self._has_test_part else "valid"
        if getattr(data, part):
            selections = self._select_given(part, COPIES_REMOVED in fingerprints)
            store = tokenize_split(selections[0].split, self.model.stored.tokenizer)
        else:
            selections = self._corpus.partition.select(part)
            store = getattr(self._corpus, part)
        # Format 1 has no fingerprint of the test part.
        if fingerprints.get(f"data.{part}", store.fingerprint) != store.fingerprint:
            raise PretraxError(
                f"{selections[0].split.source.label} has changed since this run: its {part} part "
                "does not have the stored fingerprint. Put the text back."
            )
        return ScoredText(store, selections, part, "test" if part == "test" else "dev")

    def _select_given(self, part: str, remove_copies: bool) -> tuple[Selection, ...]:
        """Return `data.valid` or `data.test` as the run used it, without reading `data.train`."""
        data = read_data_settings(self.model.stored.folder, part)
        if part == "valid" and remove_copies:  # it omits the copies of test text
            partition = Partition.find_given(data, self.model.columns)
            return remove_all_copies(partition).partition.select(part)
        source = Source.find(getattr(data, part), part, data, self.model.columns)
        return (Selection(Split(Survey(source))),)

    def _select_files(self, names: Names, parallel: bool) -> Selection:
        data = self.model.config.data
        given: dict[str, Any] = {
            "field": self.field or data.field,
            "encoding": self.encoding,
            "parallel": parallel,
        }
        given |= {"document": data.document, "format": self.format, "header": self.header}
        settings = DataSettings.parse("data", given)
        return Selection(Split(Survey(Source.find(names, "test", settings, self.model.columns))))
