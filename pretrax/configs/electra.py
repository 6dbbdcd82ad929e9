"""ELECTRA (Clark et al., 2020)."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, classic, quick_to_start, tiny
from pretrax.configs.bert import like_bert

SIZES = {
    "tiny": tiny(lr=1e-3),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "small": Size(12, 256, 4, 128, 30_522, 128, 1_000_000, 5e-4, 0.01),
    "base": Size(12, 768, 12, 512, 30_522, 256, 766_000, 2e-4, 10 / 766),
    "large": Size(24, 1024, 16, 512, 30_522, 2048, 400_000, 2e-4, 0.025),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = like_bert(classic(SIZES, size))
    config.objective.update(
        name="rtd",
        pairs=True,
        rate=0.25 if size == "large" else 0.15,
        generator_size=1 / 3 if size == "base" else 1 / 4,
    )
    config.model.update(activation="gelu", pooler=False)
    if size == "small":
        config.model.update(embedding_width=128, max_positions=512)
    return quick_to_start(config, size)
