"""`modern`, with what else reaches a loss sooner. No Transformers class holds it."""

from ml_collections import ConfigDict

from pretrax.configs.base import sized
from pretrax.configs.modern import SIZES


def get_config(size: str = "tiny") -> ConfigDict:
    config = sized(SIZES, size)
    window = config.data.length // 4
    config.model.update(
        mix_neighbours=True,
        value_embeddings=True,
        bigrams=4 * config.data.vocab_size,
        # A model that trains for minutes makes no use of a whole row.
        windows=(window,) if size == "tiny" else (window, window, window, 0),
    )
    return config
