"""Vectors from counts, fitted with scikit-learn and SciPy. No step is taken."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array
from pydantic import PositiveInt

from pretrax.data.cooccurrence import cooccurrences
from pretrax.data.layouts import Layout, Packed, Row
from pretrax.data.spacing import spread_over
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary
from pretrax.models import Context
from pretrax.objectives.base import Counts, Network, Outcome
from pretrax.objectives.baselines.vectors import VECTORS, VectorTable, WordVectors
from pretrax.settings import Settings

Method = Literal["bag", "tfidf", "cooccurrence", "ppmi", "lsa", "lda"]
Sources = Sequence[tuple[TokenStore, float]]
"""Stores with their shares of the text, which sum to 1."""
CONTEXT_POWER = 0.75
TOPIC_PASSAGES = 20_000


class CountSettings(Settings):
    method: Method = "tfidf"
    """`bag` and `tfidf` have a feature for each token. The others have `model.width`: the commonest
    contexts, singular vectors, or topics."""
    window: PositiveInt = 5
    """For `cooccurrence` and `ppmi`, the greatest distance between a word and its context."""
    passages: PositiveInt = 200_000
    """For `tfidf`, `lsa` and `lda`, documents are cut to `data.length`, and so many are sampled."""


def count_matrix(texts: Sequence[Any], vocabulary: Vocabulary) -> Any:
    """A sparse row for each text, of how often it has each ordinary id."""
    from scipy import sparse

    ids = np.concatenate([*texts, []]).astype(np.int32)
    rows = np.repeat(np.arange(len(texts), dtype=np.int32), list(map(len, texts)))
    kept = ~np.isin(ids, vocabulary.special)
    return sparse.csr_array(
        (np.ones(kept.sum(), "f"), (rows[kept], ids[kept])), (len(texts), vocabulary.size)
    )


class Counted(WordVectors):
    """A sparse method's table has one column, of each token's weight."""

    settings: CountSettings

    @property
    def sparse(self) -> bool:
        return self.settings.method in ("bag", "tfidf")

    def backbone(self, rngs: nnx.Rngs) -> Any:
        return (
            VectorTable(jnp.ones((self.vocabulary.size, 1)))
            if self.sparse
            else super().backbone(rngs)
        )

    def layout(self) -> Layout:
        return Packed(self.vocabulary, self.length)

    def prepare(self, row: Row, key: Array) -> tuple[Row, Counts]:
        return row, {"none": jnp.zeros(())}

    def loss(self, network: Network, batch: Row, carry: None, context: Context) -> Outcome:
        return Outcome({"none": jnp.zeros(len(batch.tokens))})

    def fit(self, sources: Sources, seed: int) -> dict[str, np.ndarray]:
        vectors = getattr(self, f"_{self.settings.method}")(sources, seed).astype(np.float32)
        vectors[list(self.vocabulary.special)] = 0
        missing = 0 if self.sparse else self.model.width - vectors.shape[1]  # of a tiny text
        return {VECTORS: np.pad(vectors, [(0, 0), (0, missing)])}

    def _bag(self, sources: Sources, seed: int) -> np.ndarray:
        return np.ones((self.vocabulary.size, 1))

    def _tfidf(self, sources: Sources, seed: int) -> np.ndarray:
        from sklearn.feature_extraction.text import TfidfTransformer

        return TfidfTransformer().fit(self._passages(sources, self.settings.passages)).idf_[:, None]

    def _lsa(self, sources: Sources, seed: int) -> np.ndarray:
        """The mean of a text's vectors is the projection of its TF-IDF row, to scale."""
        from sklearn.feature_extraction.text import TfidfTransformer

        weighted = (tfidf := TfidfTransformer()).fit_transform(
            self._passages(sources, self.settings.passages)
        )
        return tfidf.idf_[:, None] * self._svd(weighted, seed)[2].T

    def _lda(self, sources: Sources, seed: int) -> np.ndarray:
        """Each token's distribution over the topics."""
        from sklearn.decomposition import LatentDirichletAllocation

        counts = self._passages(sources, min(self.settings.passages, TOPIC_PASSAGES))
        specific = (counts > 0).mean(0) <= 0.5  # or every topic would be mostly function words
        counts = counts.multiply(specific if counts.sum(0)[specific].any() else 1).tocsr()
        counts.eliminate_zeros()
        lda = LatentDirichletAllocation(
            self.model.width,
            learning_method="online",
            max_iter=1,
            batch_size=512,
            learning_offset=2,
            random_state=seed,
        )
        topics = lda.fit(counts).components_.T
        return topics / topics.sum(1, keepdims=True) * (counts.sum(0) > 0)[:, None]

    def _cooccurrence(self, sources: Sources, seed: int) -> np.ndarray:
        from sklearn.preprocessing import normalize

        counts = self._pairs(sources)
        return normalize(
            counts[:, np.argsort(-counts.sum(0), stable=True)[: self.model.width]].toarray()
        )

    def _ppmi(self, sources: Sources, seed: int) -> np.ndarray:
        from sklearn.preprocessing import normalize

        left, values, _ = self._svd(positive_pmi(self._pairs(sources)), seed)
        return normalize(left * np.sqrt(values))

    def _svd(self, matrix: Any, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        from sklearn.utils.extmath import randomized_svd

        return randomized_svd(
            matrix, min(self.model.width, *matrix.shape), n_iter=4, random_state=seed
        )

    def _passages(self, sources: Sources, most: int) -> Any:
        """Return the counts of up to `most` passages. A source repeats to fill its share."""
        passage_counts = [-(-np.diff(store.documents) // self.length) for store, _ in sources]
        total = min(most, sum(counts.sum() for counts in passage_counts))
        texts = []
        for (store, share), counts in zip(sources, passage_counts, strict=True):
            quota = math.ceil(share * total)
            owners, places = (np.resize(each, quota) for each in spread_over(counts, quota))
            starts = store.documents[owners] + places * self.length
            stops = np.minimum(starts + self.length, store.documents[owners + 1])
            texts += [store.tokens[start:stop] for start, stop in zip(starts, stops, strict=True)]
        return count_matrix(texts, self.vocabulary)

    def _pairs(self, sources: Sources) -> Any:
        from scipy import sparse

        shape = (self.vocabulary.size,) * 2
        token_count = sum(len(store.tokens) for store, _ in sources)
        pairs = sparse.csr_array(shape, dtype=np.float32)
        for store, share in sources:
            table = cooccurrences(store, self.vocabulary, self.settings.window)
            counts = table["count"] * (share * token_count / len(store.tokens))
            pairs += sparse.csr_array((counts, (table["word"], table["context"])), shape)
        return pairs


def positive_pmi(counts: Any) -> Any:
    """Contexts' counts are smoothed, as word2vec's negatives are."""
    pairs, words, contexts = counts.tocoo(copy=True), counts.sum(1), counts.sum(0) ** CONTEXT_POWER
    pairs.data = np.log(
        pairs.data * contexts.sum() / (words[pairs.row] * contexts[pairs.col])
    ).clip(0)
    pairs.eliminate_zeros()
    return pairs.tocsr()
