"""GPT (Radford et al., 2018)."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, classic, quick_to_start, tiny

SIZES = {
    "tiny": tiny(lr=1e-3),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "base": Size(12, 768, 12, 512, 40_478, 64, 2_500_000, 2.5e-4, 0.0008),  # about 100 epochs
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = classic(SIZES, size)
    config.data.lowercase = True
    config.optimizer.schedule = "cosine"
    return quick_to_start(config, size)
