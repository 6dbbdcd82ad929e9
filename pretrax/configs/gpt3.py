"""GPT-3 (Brown et al., 2020): GPT-2's blocks, with every second layer's attention banded."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, classic, tiny
from pretrax.configs.gpt2 import like_gpt2


def _paper(layers: int, width: int, heads: int, batch_size: int, lr: float) -> Size:
    steps = 300 * 10**9 // (batch_size * 2048)
    return Size(layers, width, heads, 2048, 50_257, batch_size, steps, lr, warmup=375e6 / 300e9)


SIZES = {
    "tiny": tiny(lr=3e-3),
    "125m": _paper(12, 768, 12, 256, 6e-4),
    "350m": _paper(24, 1024, 16, 256, 3e-4),
    "760m": _paper(24, 1536, 16, 256, 2.5e-4),
    "1.3b": _paper(24, 2048, 16, 512, 2e-4),  # the paper prints 24 heads, but of width 128
    "2.7b": _paper(32, 2560, 32, 512, 1.6e-4),
    "6.7b": _paper(32, 4096, 32, 1024, 1.2e-4),
    "13b": _paper(40, 5120, 40, 1024, 1e-4),  # the paper prints 5140, for 40 heads of 128
    "175b": _paper(96, 12288, 96, 1536, 6e-5),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = like_gpt2(classic(SIZES, size))
    # The band is unpublished. This is GPT-Neo's, 256 of 2,048, with the dense layer first.
    config.model.windows = (0, config.data.length // 8)
    config.optimizer.decay_end = 260 / 300
    return config
