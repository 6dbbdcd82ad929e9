"""ELMo (Peters et al., 2018). It spells subwords, so that no word is unknown to it."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, sized

SIZES = {
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "tiny": Size(2, 128, 1, 32, 4096, 64, 1000, 1e-2, 0.02),
    "base": Size(2, 512, 1, 64, 32_768, 128, 1_000_000, 1e-3, 0.002),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = sized(SIZES, size)
    config.objective.name = "elmo"
    config.model.hidden_width = 256
    if size == "base":
        config.objective.update(letters=48, filters=(32, 32, 64, 128, 256, 512, 1024))
        config.model.update(hidden_width=4096, dropout=0.1)
    return config
