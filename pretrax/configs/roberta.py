"""RoBERTa (Liu et al., 2019): BERT on full rows of sentences, with no sentence task."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, classic, quick_to_start, tiny
from pretrax.configs.bert import like_bert

SIZES = {
    "tiny": tiny(lr=1.5e-3),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "base": Size(12, 768, 12, 512, 50_265, 8192, 500_000, 6e-4, 0.048),
    "large": Size(24, 1024, 16, 512, 50_265, 8192, 500_000, 4e-4, 0.06),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = like_bert(classic(SIZES, size))
    config.objective.update(name="mlm", whole_sentences=True)
    config.data.update(tokenizer="bpe", lowercase=False)
    config.model.update(
        activation="gelu", norm_epsilon=1e-5, segment_types=1, position_offset=2, init="normal"
    )
    config.model.pooler = False
    config.optimizer.update(beta2=0.98, bias_correction=True, clip=None)
    return quick_to_start(config, size)
