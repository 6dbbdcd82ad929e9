"""From counting words to ELECTRA, on one text and one tokenizer."""

from ml_collections import ConfigDict

from pretrax.configs.sweeps import study

COUNTS = ("bag", "tfidf", "cooccurrence", "lsa", "lda", "ppmi")
TRAINED = (
    "cbow",
    "skipgram",
    "glove",
    "elmo",
    "gpt1",
    "bert",
    "transformer_xl",
    "xlnet",
    "electra",
)


def get_config() -> ConfigDict:
    arms = [{"name": method, "base": f"counts:{method}"} for method in COUNTS]
    arms += [{"base": preset} for preset in TRAINED]
    return study("modern", arms, {"data.held_out": 0.05, "data.vocab_size": 8192})
