"""GPT-2 (Radford et al., 2019). Its optimizer and budget are unpublished; these follow GPT-3."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, classic, tiny

SIZES = {
    "tiny": tiny(lr=3e-3),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "124m": Size(12, 768, 12, 1024, 50_257, 512, 600_000, 6e-4, 0.00125),
    "355m": Size(24, 1024, 16, 1024, 50_257, 512, 600_000, 3e-4, 0.00125),
    "774m": Size(36, 1280, 20, 1024, 50_257, 512, 600_000, 2.5e-4, 0.00125),
    "1558m": Size(48, 1600, 25, 1024, 50_257, 512, 600_000, 2e-4, 0.00125),
}


def get_config(size: str = "tiny") -> ConfigDict:
    return like_gpt2(classic(SIZES, size))


def like_gpt2(config: ConfigDict) -> ConfigDict:
    config.model.update(norm_position="pre", residual_init="depth", dropout=0.0)
    config.optimizer.update(beta2=0.95, weight_decay=0.1, schedule="cosine", floor=0.1)
    return config
