"""ModernBERT (Warner et al., 2024), with the length and the peak rate of its first phase."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, sized, tiny

SIZES = {
    "tiny": tiny(lr=None, warmup=0.02),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "base": Size(22, 768, 12, 1024, 50_368, 4608, 364_000, 8e-4, 0.002),
    "large": Size(28, 1024, 16, 1024, 50_368, 4928, 340_000, 5e-4, 0.002),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = sized(SIZES, size)
    window = 1 + (4 if size == "tiny" else 64)  # tokens to each side
    config.objective.update(name="mlm", rate=0.3)
    config.model.update(
        hidden_width={"base": 1152, "large": 2624}.get(size),
        gated=True,
        activation="gelu",
        norm="layer",
        norm_weights="scale",
        norm_epsilon=1e-5,
        skip_first_norm=True,
        qk_norm=False,
        windows=(0, window, window),
        window_rotary_base=10_000.0,
        tie_head=True,
        head_transform=True,
        head_bias=True,
        softcap=None,
        init="truncated",
        init_std=0.02,
        residual_init="depth",
    )
    if size != "tiny":
        config.optimizer.update(name="adamw", beta2=0.98, epsilon=1e-6, decay_start=0.9)
    return config
