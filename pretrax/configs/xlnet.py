"""XLNet (Yang et al., 2019)."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, classic, quick_to_start, tiny

SIZES = {
    "tiny": tiny(lr=1.5e-3),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "base": Size(12, 768, 12, 512, 32_000, 2048, 500_000, 4e-4, 0.08),
    "large": Size(24, 1024, 16, 512, 32_000, 2048, 500_000, 4e-4, 0.08),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = classic(SIZES, size)
    memory = config.data.length * 3 // 4
    config.objective.update(name="plm", memory=memory, pairs=True, both_directions=True)
    config.data.tokenizer = "unigram"
    config.model.update(
        norm_epsilon=1e-12,
        activation="gelu",
        attention_bias=False,
        positions="relative",
        relative_segments=True,
        head_bias=True,
        dropout_sites=("embedding", "attention", "residual", "hidden", "distances", "output"),
    )
    config.optimizer.epsilon = 1e-6
    return quick_to_start(config, size)
