"""The default: rotary, QK-norm, ReLU², softcap, an untied head and Muon, laid out as NanoChat is.

It is every setting at its default, and runs any objective.
"""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, sized, tiny

SIZES = {
    "tiny": tiny(lr=None, warmup=0.02),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "small": Size(6, 384, 6, 512, 16_384, 64, 20_000, 4e-3, 0.02),
    "base": Size(12, 768, 6, 1024, 32_768, 256, 20_000, 2e-3, 0.02),
}


def get_config(size: str = "tiny") -> ConfigDict:
    return sized(SIZES, size)
