"""T5 (Raffel et al., 2020), with AdamW in the place of Adafactor. Sentinels add 100 ids."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, classic, tiny

SIZES = {
    "tiny": tiny(lr=4e-3, warmup=0.05),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "small": Size(6, 512, 8, 512, 32_028, 128, 524_288, 1e-3, 0.02),
    "base": Size(12, 768, 12, 512, 32_028, 128, 524_288, 1e-3, 0.02),
    "large": Size(24, 1024, 16, 512, 32_028, 128, 524_288, 1e-3, 0.02),
}


def get_config(size: str = "tiny") -> ConfigDict:
    return like_t5(classic(SIZES, size), size)


def like_t5(config: ConfigDict, size: str) -> ConfigDict:
    config.objective.update(name="span_corruption", placement="paper")
    config.data.tokenizer = "unigram"
    config.model.update(
        norm="rms",
        norm_weights="scale",
        norm_position="pre",
        norm_epsilon=1e-6,
        activation="relu",
        attention_bias=False,
        feed_forward_bias=False,
        positions="buckets",
        # T5 scales its logits down instead, which is the same function.
        scale_embeddings=True,
        dropout_sites=("embedding", "attention", "residual", "hidden", "output"),
        init="fan_in",
        init_std=config.model.width**-0.5,
    )
    config.optimizer.update(beta2=0.98, weight_decay=0.0, schedule="inverse_sqrt")
    if size == "tiny":
        config.model.update(dropout=0.0, local_init=True)
        config.optimizer.update(schedule="linear", decay_start=0.5)
    return config
