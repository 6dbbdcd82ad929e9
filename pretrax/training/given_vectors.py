"""Starting a table of embeddings from word vectors in word2vec's or GloVe's text format."""

from pathlib import Path

import jax
import numpy as np
from tokenizers import Tokenizer

from pretrax.data import records
from pretrax.errors import PretraxError
from pretrax.files import local_path
from pretrax.models.local_init import with_shared_feature
from pretrax.objectives import Objective
from pretrax.terminal import console
from pretrax.training.blueprint import Weights

TABLE = "backbone.embeddings.tokens"


class GivenVectors:
    """A token takes the vector of its spelling, else of its text, else of that lower-cased."""

    def __init__(self, name: str, tokenizer: Tokenizer, objective: Objective) -> None:
        self.model, vocabulary = objective.model, objective.vocabulary
        ids = vocabulary.ordinary()
        texts = [text.strip() for text in tokenizer.decode_batch(ids[:, None].tolist())]
        names = {
            i: (vocabulary.spellings[i], t, t.lower()) for i, t in zip(ids, texts, strict=True)
        }
        known = _read(local_path(name), {word for each in names.values() for word in each})
        found = {
            i: next((known[word] for word in each if word in known), None)
            for i, each in names.items()
        }
        self.ids = np.array([i for i, vector in found.items() if vector is not None])
        if not len(self.ids):
            raise PretraxError(f"No word of {name} is a token of this run. Check train.vectors.")
        self.vectors = np.array([found[i] for i in self.ids])
        if (width := self.vectors.shape[1]) > self.model.table_width:
            raise PretraxError(
                f"The vectors of {name} have {width} features. Make model.width that or more."
            )

    def put_into(self, weights: Weights) -> Weights:
        """They fill the table's last features, centred and at the scale of its other values."""
        console.print(
            f"{len(self.ids):,} of {len(weights[TABLE]):,} tokens start from train.vectors."
        )
        vectors = self.vectors - self.vectors.mean(0)
        vectors *= self.model.init_std / (vectors.std() or 1)

        def put(table: jax.Array, vectors: jax.Array) -> jax.Array:
            return with_shared_feature(
                self.model, table.at[self.ids, -vectors.shape[1] :].set(vectors)
            )

        return weights | {
            TABLE: jax.jit(put, out_shardings=weights[TABLE].sharding)(weights[TABLE], vectors)
        }


def _read(path: Path, wanted: set[str]) -> dict[str, np.ndarray]:
    vectors, width = {}, 0
    for number, line in enumerate(records.lines(path, "utf-8"), 1):
        if line.isspace() or (
            not width and len(line.split()) == 2 and "".join(line.split()).isdecimal()
        ):
            continue  # word2vec's header
        width = width or len(line.split()) - 1
        if line.split(maxsplit=1)[0] not in wanted:
            continue
        word, *values = line.rsplit(maxsplit=width)  # a few of GloVe's words hold spaces
        if word in vectors:  # The first is the most frequent; fastText repeats words with a U+00A0.
            continue
        try:
            vectors[word] = np.array(values, np.float32)
        except ValueError:
            values = []
        if not (0 < len(values) == width and np.isfinite(vectors[word]).all()):
            raise PretraxError(f"{path}, line {number} is not a word and {width} numbers. Mend it.")
    return vectors
