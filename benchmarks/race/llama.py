"""Reaches the Llama peer's loss, and exports to a stock class."""

from ml_collections import ConfigDict

import pretrax


def get_config() -> ConfigDict:
    return pretrax.get_config("modern", {"model.heads": 2, "train.steps": 290})
