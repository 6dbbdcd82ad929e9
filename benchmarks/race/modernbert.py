"""Reaches the ModernBERT peer's loss."""

from ml_collections import ConfigDict

import pretrax


def get_config() -> ConfigDict:
    config = pretrax.get_config("speedrun", {"objective.name": "mlm", "train.steps": 230})
    config.objective.rate = 0.45
    config.model.update(tie_head=True, windows=(5,), bigrams=0, value_embeddings=False)
    config.optimizer.embedding_rate = 2.5
    return config
