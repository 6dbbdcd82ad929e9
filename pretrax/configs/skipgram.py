"""word2vec's skip-gram (Mikolov et al., 2013)."""

from ml_collections import ConfigDict

from pretrax.configs.base import word_vectors


def get_config(size: str = "tiny") -> ConfigDict:
    config = word_vectors("skipgram", size)
    config.objective.drawn = 64
    return config
