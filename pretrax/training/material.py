"""What a run learns from and is judged on. Pretraining's is a corpus, fine-tuning's a task."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from tokenizers import Tokenizer

from pretrax.data.vocabulary import Vocabulary
from pretrax.training.blueprint import Blueprint, Weights
from pretrax.training.step import Stepper
from pretrax.training.stored import StoredRun


class Material(Protocol):
    tokenizer: Tokenizer
    """It frames text as the objective does."""
    vocabulary: Vocabulary
    source: StoredRun | None
    """The run whose weights this one starts from."""
    shape: tuple[int, int]
    """The rows of a step, and their length."""
    epoch: float
    """The steps of one pass."""
    columns: tuple[str, str] | None
    """Of parallel text."""

    def describe(self) -> str: ...

    def fingerprints(self) -> dict[str, Any]:
        """Of the content, by the setting that names its source."""

    def batches(self, start: int, stop: int, places: Sequence[int], part: str) -> Iterator[Any]:
        """The rows in `places` of these steps of a part. Each depends on the seed and its step."""

    def validate(self, stepper: Stepper, weights: Weights) -> tuple[dict[str, Any], float]:
        """Figures that include a "loss", and a cost. The checkpoint that costs least is best."""

    def conclude(self, blueprint: Blueprint, best: Callable[[], Weights]) -> dict[str, Any]:
        """What it adds to the result. Called once, after the last step."""
