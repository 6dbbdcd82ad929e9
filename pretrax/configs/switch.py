"""The Switch Transformer (Fedus et al., 2021): T5 with experts, here in every layer."""

from ml_collections import ConfigDict

from pretrax.configs.base import classic
from pretrax.configs.t5 import SIZES, like_t5


def get_config(size: str = "tiny") -> ConfigDict:
    config = like_t5(classic(SIZES, size), size)
    config.model.experts = 8
    return config
