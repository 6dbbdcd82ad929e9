"""GloVe (Pennington et al., 2014)."""

from ml_collections import ConfigDict

from pretrax.configs.base import word_vectors


def get_config(size: str = "tiny") -> ConfigDict:
    config = word_vectors("glove", size)
    config.optimizer.update(lr=2.0, epsilon=200.0)  # nearly SGD, as the authors' code is
    config.objective.x_max = 5.0 if size == "tiny" else 100.0
    config.train.epochs = 15 if size == "tiny" else 50
    return config
