"""Reaches nanochat's loss."""

from ml_collections import ConfigDict

import pretrax


def get_config() -> ConfigDict:
    return pretrax.get_config("speedrun", {"model.heads": 2, "train.steps": 620})
