"""Vectors from counts. In the place of a size it takes a method, as in counts:ppmi."""

import typing

from ml_collections import ConfigDict

from pretrax.configs.base import word_vectors
from pretrax.objectives.baselines.counts import Method


def get_config(size: str = "tiny") -> ConfigDict:
    methods = typing.get_args(Method)
    config = word_vectors("counts", size, other_sizes=methods)
    config.data.length = 256
    config.optimizer.name = "adamw"  # it takes no step
    if size in methods:
        config.objective.method = size
    return config
