"""Keep the text that selects a trial's checkpoint apart from the text that is reported."""

from dataclasses import replace
from typing import Any

from pretrax.training.blueprint import Weights
from pretrax.training.config import Config
from pretrax.training.inputs import Inputs
from pretrax.training.run_folder import RunFolder
from pretrax.training.step import Stepper


class TrialInputs(Inputs):
    """Without test text, a sweep reports the second half of the validation text.

    These inputs then validate on the first half, as the search for a learning rate does.
    """

    def __init__(
        self, config: Config, folder: RunFolder | None = None, remove_copies: bool = True
    ) -> None:
        super().__init__(config, folder, remove_copies)
        self.is_halved = self.corpus.test is None
        if not self.is_halved:
            return
        first_half = self.corpus.valid.half(False, self.tokenizer.decode)
        for label, batches in self.validation.items():
            if batches.store is self.corpus.valid:
                self.validation[label] = replace(batches, store=first_half)

    def validate(self, stepper: Stepper, weights: Weights) -> tuple[dict[str, Any], float]:
        report, cost = super().validate(stepper, weights)
        if self.is_halved:
            report["text_fraction"] = 0.5
        return report, cost
