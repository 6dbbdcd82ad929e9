"""Reaches the ModernBERT peer's loss with the `modernbert` preset, which exports to its class."""

from ml_collections import ConfigDict

import pretrax


def get_config() -> ConfigDict:
    return pretrax.get_config("modernbert", {"train.steps": 370})
