"""Transformer-XL (Dai et al., 2019). `base` and `large` are its models of bytes, for enwik8."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, classic, tiny

BYTES = 256 + 6  # and the control tokens
SIZES = {
    "tiny": tiny(lr=2e-3),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "base": Size(12, 512, 8, 512, BYTES, 22, 400_000, 2.5e-4, 0),
    "large": Size(24, 1024, 8, 768, BYTES, 64, 400_000, 2.5e-4, 0.01),
    "wt103": Size(16, 410, 10, 150, 267_735, 60, 200_000, 2.5e-4, 0),
    "wt103_large": Size(18, 1024, 16, 384, 267_735, 128, 4_000_000, 2.5e-4, 0.004),
}
DETAILS = {
    # feed-forward width, dropout, and in evaluation: memory, greatest distance
    "tiny": (512, 0.1, 384, 192),
    "base": (2048, 0.1, 2100, 820),
    "large": (3072, 0.15, 3800, 1000),
    "wt103": (2100, 0.1, 640, 400),
    "wt103_large": (4096, 0.2, 1600, 1000),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = classic(SIZES, size)
    hidden_width, dropout, memory, max_distance = DETAILS[size]
    config.objective.update(
        name="memory_lm", eval_memory=memory, eval_same_length=True, eval_max_distance=max_distance
    )
    config.model.update(
        hidden_width=None if hidden_width == 4 * config.model.width else hidden_width,
        activation="relu",
        attention_bias=False,
        scale_embeddings=True,
        positions="relative",
        share_relative_biases=size != "wt103_large",
        head_bias=True,
        dropout=dropout,
        dropout_sites=("embedding", "residual", "hidden", "distances", "output"),
    )
    if size.endswith("large"):
        config.model.dropout_sites += ("attention",)
    config.optimizer.update(schedule="cosine", weight_decay=0.0, clip=0.25)
    return config
