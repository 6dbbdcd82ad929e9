"""BERT (Devlin et al., 2019), uncased. `mini` to `medium` are from Turc et al. (2019)."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, classic, quick_to_start, tiny

SIZES = {
    "tiny": tiny(lr=1.5e-3),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "mini": Size(4, 256, 4, 512, 30_522, 256, 1_000_000, 1e-4, 0.01),
    "small": Size(4, 512, 8, 512, 30_522, 256, 1_000_000, 1e-4, 0.01),
    "medium": Size(8, 512, 8, 512, 30_522, 256, 1_000_000, 1e-4, 0.01),
    "base": Size(12, 768, 12, 512, 30_522, 256, 1_000_000, 1e-4, 0.01),
    "large": Size(24, 1024, 16, 512, 30_522, 256, 1_000_000, 1e-4, 0.01),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = like_bert(classic(SIZES, size))
    config.objective.update(name="mlm", sentence_task="nsp")
    return quick_to_start(config, size)


def like_bert(config: ConfigDict) -> ConfigDict:
    config.data.update(tokenizer="wordpiece", lowercase=True)
    config.model.update(
        norm_epsilon=1e-12,
        embedding_norm=True,
        segment_types=2,
        head_transform=True,
        head_bias=True,
        pooler=True,
        init="truncated",
    )
    config.optimizer.update(epsilon=1e-6, bias_correction=False)
    return config
