"""`pretrax evaluate`: which yardstick each name or file gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from pretrax.data.parallel import Pair
from pretrax.data.store import TokenStore
from pretrax.data.tasks.columns import Columns
from pretrax.data.tasks.files import is_parallel, split_files
from pretrax.data.tasks.items import Item
from pretrax.data.tasks.labels import label_set
from pretrax.data.tasks.options import TaskOptions, TunedTask
from pretrax.data.tasks.row_hashes import SeenRows
from pretrax.data.tasks.splits import TaskData
from pretrax.errors import PretraxError, suggest
from pretrax.evaluation import label_free, preferences, words
from pretrax.evaluation.features import Features
from pretrax.evaluation.held_out import HeldOut
from pretrax.evaluation.likelihood import MOST_TOKENS, likelihood
from pretrax.evaluation.predicting import scores_of
from pretrax.evaluation.pretrained import Pretrained
from pretrax.evaluation.scores import Score
from pretrax.evaluation.scoring import Scorer
from pretrax.evaluation.task_history import find_seen_rows, measure_overlap
from pretrax.evaluation.translation import translation_scores
from pretrax.evaluation.word_counts import WordCounts
from pretrax.files import local_path
from pretrax.objectives.encoder_decoder import EncoderDecoder
from pretrax.objectives.tasks import TaskObjective
from pretrax.terminal import console
from pretrax.training.task_record import TaskRecord

STANDARD = ("likelihood", "word_order", "retrieval")
OF_TEXT = (*STANDARD, "translation")
"""The yardsticks that read the run's held-out text."""
SPLITS = ("test", "dev", "train")
PROBED = ("classification", "regression", "tagging")
CLASSIFIERS = ("logistic", "naive_bayes", "tree")
SCORED_SHARE = 0.2
"""Of a task that is one file, if a probe must learn from the rest."""


class Yardstick(NamedTuple):
    scores: Callable[[Pretrained], list[Score]]
    """Of any weights of the model."""
    split: str
    of_features: Callable[[Features | WordCounts], list[Score]] | None = None
    """The same, if it reads nothing but the vectors of texts."""

    @classmethod
    def by_features(
        cls, score: Callable[[Features | WordCounts], list[Score]], split: str
    ) -> Yardstick:
        return cls(lambda model: score(model.features), split, score)


def _with_details[T](
    compute_scores: Callable[[T], list[Score]], details: dict[str, Any]
) -> Callable[[T], list[Score]]:
    """Return `compute_scores` with `details` added to each score that has a value."""

    def compute_with_details(scored: T) -> list[Score]:
        return [
            score if score.value is None else score.add_details(details)
            for score in compute_scores(scored)
        ]

    return compute_with_details


def task_path(name: str | Path) -> Path:
    if not (path := local_path(name)).exists():
        raise PretraxError(
            f"{name} is neither a task's file or folder nor a yardstick. "
            f"{suggest(str(name), OF_TEXT)}"
        )
    return path


@dataclass
class Evaluation:
    model: Pretrained
    text: str | Path | None = None
    """For the standard yardsticks. None: the run's own held-out text."""
    split: str = "test"
    """Or "dev", which leaves the test data unread. Where there is none, dev data stands in."""
    apart: bool = False
    """Where the run has no test text, give dev and test each a half of its validation text."""
    floor: bool = False
    """Also score the same model untrained."""
    probe: bool = False
    """Probe or prompt a fine-tuned model too, where its own head would answer."""
    classifier: str = "logistic"
    """What a probe fits to classes or tags."""
    tokens: int = MOST_TOKENS
    window: int | None = None
    stride: int | None = None
    shots: int = 0
    template: str = preferences.SLOT
    prefix: str = ""
    """Goes before each source that is translated."""
    beams: int = 4
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str = "utf-8"
    format: str | None = None
    header: bool | None = None
    unlabelled: str | int | Sequence[str | int] | None = None
    """These three are as in `TaskOptions`."""

    def scores(self, names: Sequence[str | Path]) -> list[dict[str, Any]]:
        if self.split not in ("dev", "test") or self.tokens < 1:
            raise PretraxError("Give the split dev or test, and 1 or more tokens.")
        if self.classifier not in CLASSIFIERS:
            raise PretraxError(
                f"{self.classifier} is no classifier. {suggest(self.classifier, CLASSIFIERS)}"
            )
        self._scorer(self.model)  # refuses a bad window or stride
        # Every file is read before any long work starts.
        usual = ("translation", "retrieval") if self.model.objective.reads_pairs else STANDARD
        yardsticks = {str(name): self.yardstick(name) for name in names or usual}
        untrained, rows = self.model.untrained() if self.floor else None, []
        for name, (yardstick, split, _) in yardsticks.items():
            console.print(f"Scoring {name}")
            floors = {s.metric: s.value for s in yardstick(untrained)} if untrained else {}
            for score in yardstick(self.model):
                floor = {"floor": floors[score.metric]} if floors else {}
                rows.append({"task": name, "split": split, **score.plain(), **floor})
        return rows

    def _scorer(self, model: Pretrained) -> Scorer:
        return Scorer(model.reader, model.frame, self.window, self.stride)

    @cached_property
    def held_out(self) -> HeldOut:
        return HeldOut(
            self.model,
            self.text,
            self.split,
            self.apart,
            self.columns.get("text"),
            self.encoding,
            self.format,
            self.header,
        )

    def yardstick(self, name: str | Path) -> Yardstick:
        decodes = isinstance(self.model.objective, EncoderDecoder)
        if name == "translation":
            pairs, split = self.held_out.pairs() if decodes else ([], self.split)
            return Yardstick(partial(self._translation, pairs), split)
        if name in STANDARD:
            store, split = self.held_out.store
            overlap = self.held_out.overlap
            if name == "retrieval":
                retrieval = partial(label_free.retrieval, store=store)
                return Yardstick.by_features(_with_details(retrieval, overlap), split)
            return Yardstick(
                _with_details(partial(getattr(self, f"_{name}"), store), overlap), split
            )
        files = split_files(task_path(name))
        if self.split == "dev":
            files.pop("test", None)
        if not files:
            raise PretraxError(f"{name} has a test file only. Leave out --split dev.")
        split = next(split for split in SPLITS if split in files)
        if decodes and is_parallel(files[split], self.columns, self.encoding, self._task_options):
            pairs = self.held_out.pairs_in(str(files[split]))
            return Yardstick(partial(self._translation, pairs), split.replace("train", "all"))
        return self._of_task(name, files)

    @property
    def _task_options(self) -> TaskOptions:
        return TaskOptions(self.format, self.header, self.unlabelled)

    @cached_property
    def _seen_rows(self) -> SeenRows:
        return find_seen_rows(self.model.stored.folder)

    def _read_task(self, files: dict[str, Path]) -> TaskData:
        objective = self.model.objective
        if not isinstance(objective, TaskObjective):
            return TaskData.read(files, Columns(self.columns), self.encoding, self._task_options)
        record = TaskRecord.read(self.model.stored.folder.path)
        markers = record.unlabelled if record else None
        tuned = TunedTask(self.model.config.objective_name, objective.settings.labels, markers)
        columns = Columns(self.columns, preferred=dict(objective.settings.columns))
        options = self._task_options
        return TaskData.read(files, columns, self.encoding, options, None if self.probe else tuned)

    def _of_task(self, name: str | Path, files: dict[str, Path]) -> Yardstick:
        data = self._read_task(files)
        tuned_for_it = data.kind == self.model.config.objective_name and not self.probe
        if not tuned_for_it and data.kind in ("spans", "responses"):
            raise PretraxError(f"{name} needs a model that is tuned to it. Use pretrax finetune.")
        probed = not tuned_for_it and data.kind in PROBED
        if probed and not {"train", "test"} <= data.splits.keys():
            data = data.with_dev(SCORED_SHARE)
        console.print(*data.notes, sep="\n")
        split = next(split for split in SPLITS if split in data.splits)
        train = data.splits.get("train", data.splits[split])
        seen = self._seen_rows
        if probed:  # A sweep chooses its learning rate on the dev rows.
            dev = data.splits.get("dev", ()) if split == "test" else ()
            seen = seen.merge(SeenRows.from_items(data.kind, train, dev))
        scored = data.select_scored(split, seen, split.replace("train", "all"))
        details = measure_overlap(scored, data.kind, self.model.stored.folder)
        if probed:
            from pretrax.evaluation.probes import probe  # scikit-learn takes a second to import

            run_probe = partial(
                probe, kind=data.kind, train=train, scored=scored.items, classifier=self.classifier
            )
            return Yardstick.by_features(_with_details(run_probe, details), scored.split)
        score_rows = self._own_head if tuned_for_it else partial(self._frozen, data, train)
        return Yardstick(_with_details(partial(score_rows, scored.items), details), scored.split)

    def _likelihood(self, store: TokenStore, model: Pretrained) -> list[Score]:
        objective, windowed = model.objective, self.window or self.stride
        remembers = not model.stored.fine_tuned and objective.layout().streams
        return likelihood(self._scorer(model), store, self.tokens, remembers and not windowed)

    def _word_order(self, store: TokenStore, model: Pretrained) -> list[Score]:
        return label_free.word_order(self._scorer(model), store)

    def _translation(self, pairs: list[Pair], model: Pretrained) -> list[Score]:
        if not pairs:
            return [Score.inapplicable("bleu", "It needs an encoder-decoder, and parallel text.")]
        sources, references = zip(*pairs, strict=True)
        written = model.translate(sources, self.beams, prefix=self.prefix)
        overlap = self.held_out.training_text.measure_pairs(pairs)
        return translation_scores(written, references, beams=self.beams, **overlap)

    def _frozen(
        self, data: TaskData, train: list[Item], scored: list[Item], model: Pretrained
    ) -> list[Score]:
        scorer = self._scorer(model)
        if data.kind == "minimal_pairs":
            return preferences.minimal_pairs(scorer, scored)
        if data.kind == "choice":
            return preferences.prompted_choice(scorer, scored, train, self.shots, self.template)
        if not isinstance(features := model.features, Features):
            return [
                Score.inapplicable(
                    "accuracy" if data.kind == "analogies" else "spearman", words.NO_WORD_VECTORS
                )
            ]
        return words.word_scores(features, data.kind, scored)

    def _own_head(self, scored: list[Item], model: Pretrained) -> list[Score]:
        objective = model.objective
        assert isinstance(objective, TaskObjective)
        if labels := objective.settings.labels:
            label_set([Item("", (), labels)], scored)
        scores = scores_of(model.reader, scored, objective.encode_items(scored, model.frame))
        return [score.add_details({"own_head": True}) for score in scores]
