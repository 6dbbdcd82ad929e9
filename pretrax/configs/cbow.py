"""word2vec's continuous bag of words (Mikolov et al., 2013)."""

from ml_collections import ConfigDict

from pretrax.configs.base import word_vectors


def get_config(size: str = "tiny") -> ConfigDict:
    config = word_vectors("cbow", size)
    config.objective.update(subsampling=1e-4, drawn=16)
    config.optimizer.epsilon = 0.1
    return config
