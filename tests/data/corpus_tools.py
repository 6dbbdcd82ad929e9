"""Small corpora, and ways to read a store back as text."""

import itertools
import json
import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pretrax.data.corpus import prepare
from pretrax.data.settings import CONTROL_TOKENS, DataSettings

WORDS = """river stone garden window quietly remembered travelling unbelievable orange morning
carried beneath letter harbour whistled seventeen the and was over their"""


def prose(sentences, seed=0):
    rng = random.Random(seed)
    return [
        " ".join(rng.choices(WORDS.split(), k=rng.randint(5, 14))).capitalize() + "."
        for _ in range(sentences)
    ]


def articles(count, sentences=5):
    return [" ".join(prose(sentences, seed)) for seed in range(count)]


def write_jsonl(path, documents):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


def byte_tokenizer():
    names = [*CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    return tokenizer


BYTES = byte_tokenizer()


def whole_store(source, tokenizer=BYTES, **settings):
    """The store of a source with nothing held out."""
    return prepare(DataSettings(train=source, valid=source, **settings), tokenizer).valid


def spans(store, offsets, tokenizer=BYTES):
    return [tokenizer.decode(store.tokens[a:b].tolist()) for a, b in itertools.pairwise(offsets)]


def documents(store, tokenizer=BYTES):
    return spans(store, store.documents, tokenizer)


def read(source, **settings):
    return documents(whole_store(source, **settings))
