"""The training steps that are estimated for an H100 and timed on a GPU."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Case(NamedTuple):
    preset: str
    batch_size: int
    target_tokens_per_second: int
    """What the roofline estimate for one H100 must reach."""
    settings: Mapping[str, Any] = {}

    def get_overrides(self) -> dict[str, Any]:
        return {**self.settings, "train.batch_size": self.batch_size, "mesh.data": 1}


NO_DROPOUT = {"model.dropout": 0.0}
LONG = {"data.length": 8192}
NO_MEMORY = {"objective.memory": 0, "objective.both_directions": False}
CASES = {
    "gpt2": Case("gpt2:124m", 32, 520_000),
    "modern": Case("modern:base", 32, 510_000),
    "modern-small": Case("modern:small", 64, 2_300_000),
    "modern-8k": Case("modern:base", 4, 220_000, LONG | {"objective.isolate_documents": True}),
    "bert-dropout": Case("bert:base", 64, 480_000),
    "bert": Case("bert:base", 64, 700_000, NO_DROPOUT),
    "modernbert": Case("modernbert:base", 32, 400_000),
    "modernbert-8k": Case("modernbert:base", 4, 180_000, LONG),
    "electra": Case("electra:base", 32, 480_000, NO_DROPOUT),
    "transformer-xl": Case("transformer_xl:base", 32, 500_000, NO_DROPOUT),
    "xlnet": Case("xlnet:base", 16, 300_000, NO_DROPOUT | NO_MEMORY),
}
