"""ALBERT (Lan et al., 2020), version 2: one shared block, narrow embeddings, sentence order."""

from ml_collections import ConfigDict

from pretrax.configs.base import Size, classic, quick_to_start, tiny
from pretrax.configs.bert import like_bert

SIZES = {
    "tiny": tiny(lr=1e-2),
    # layers, width, heads, length, vocabulary, batch, steps, rate, warm-up
    "base": Size(12, 768, 12, 512, 30_000, 4096, 125_000, 0.00176, 0.025),
    "large": Size(24, 1024, 16, 512, 30_000, 4096, 125_000, 0.00176, 0.025),
    "xlarge": Size(24, 2048, 16, 512, 30_000, 4096, 125_000, 0.00176, 0.025),
    "xxlarge": Size(12, 4096, 64, 512, 30_000, 4096, 125_000, 0.00176, 0.025),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = like_bert(classic(SIZES, size))
    config.objective.update(name="mlm", masking="ngram", sentence_task="sop")
    config.data.tokenizer = "unigram"
    config.model.update(share_layers=True, dropout=0.0)
    config.model.embedding_width = 64 if size == "tiny" else 128
    config.optimizer.name = "lamb"
    quick_to_start(config, size)
    config.model.init_std, config.optimizer.embedding_rate = 0.02, 1.0  # LAMB scales its own steps
    return config
