"""The encoder-decoder Transformer (Vaswani et al., 2017). `small` suits some 30,000 pairs."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, classic, tiny

SIZES = {
    "tiny": tiny(lr=1e-2, warmup=0.05),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "small": Size(3, 128, 4, 64, 4096, 32, 1000, 1e-2, 0.05),
    # 25,000 tokens a side. The rate is (width x warm-up)^-0.5.
    "base": Size(6, 512, 8, 256, 37_000, 96, 100_000, 7e-4, 0.04),
    "big": Size(6, 1024, 16, 256, 37_000, 96, 300_000, 5e-4, 4000 / 300_000),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = classic(SIZES, size)
    config.objective.name = "seq2seq"
    config.model.update(
        activation="relu",
        attention_bias=False,
        positions="sinusoidal",
        scale_embeddings=True,
        dropout=0.3 if size == "big" else 0.1,
        dropout_sites=("embedding", "residual"),
        init="fan_in",
        init_std=config.model.width**-0.5,
    )
    config.optimizer.update(beta2=0.98, epsilon=1e-9, weight_decay=0.0)
    if size == "small":
        config.train.microbatches = 2
    if size in ("base", "big"):
        config.optimizer.update(schedule="inverse_sqrt", clip=None)
    else:  # a run of minutes is over before the paper's recipe has warmed up
        config.model.update(residual_init="depth", init_std=0.045, dropout=0.03)
        config.optimizer.update(name="muon", momentum=0.9, muon_scale="outputs", decay_start=0.3)
        config.optimizer.weight_decay = 0.1
    return config
