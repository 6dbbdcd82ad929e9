"""LLaMA (Touvron et al., 2023)."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, sized, tiny

SIZES = {
    "tiny": tiny(lr=3e-3, warmup=0.05),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "7b": Size(32, 4096, 32, 2048, 32_000, 2048, 250_000, 3e-4, 0.008),
    "13b": Size(40, 5120, 40, 2048, 32_000, 2048, 250_000, 3e-4, 0.008),
    "33b": Size(60, 6656, 52, 2048, 32_000, 2048, 350_000, 1.5e-4, 2 / 350),
    "65b": Size(80, 8192, 64, 2048, 32_000, 2048, 350_000, 1.5e-4, 2 / 350),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = sized(SIZES, size)
    config.model.update(
        gated=True,
        activation="silu",
        norm_weights="scale",
        embedding_norm=False,
        qk_norm=False,
        softcap=None,
        init="normal",
        init_std=0.02,
        residual_init="same",
    )
    if size != "tiny":  # 8/3 of the width, rounded up to a multiple of 256
        config.model.hidden_width = -(-config.model.width // 96) * 256
    config.optimizer.update(
        name="adamw", weight_decay=0.1, schedule="cosine", decay_start=0.0, floor=0.1
    )
    return config
