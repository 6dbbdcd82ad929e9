"""Cutting a store into chunks of whole sentences."""

import bisect
import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from pretrax.data.store import TokenStore


@functools.lru_cache(maxsize=64)
def sentence_chunks(
    store: TokenStore, room: int, across_documents: bool
) -> Int[np.ndarray, " chunks+1"]:
    """Where each chunk starts, then the token count. Only a sentence over `room` is split.

    Within documents, a chunk may hold its document's EOS on top of `room`.
    """
    name = f"chunks-{room}-{'across' if across_documents else 'within'}"
    return store.table(name, lambda: np.fromiter(_cuts(store, room, across_documents), np.int64))


def _cuts(store: TokenStore, room: int, across_documents: bool) -> Iterator[int]:
    sentences = store.sentences.data  # a memoryview yields plain ints, which bisect compares faster
    ends, eos = ([len(store.tokens)], 0) if across_documents else (store.documents.data[1:], 1)
    start = sentence = 0
    for end in ends:
        yield start
        while end - start > room + eos:
            sentence = bisect.bisect_right(sentences, start + room, lo=sentence) - 1
            start = sentences[sentence] if sentences[sentence] > start else start + room
            yield start
        start = end
    yield start
