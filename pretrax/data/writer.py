"""Writes a token store a block at a time."""

import hashlib
import json
from collections import Counter
from pathlib import Path

import numpy as np

from pretrax.data.encoder import Block
from pretrax.data.entries import digest_of
from pretrax.data.store import ARRAYS
from pretrax.data.vocabulary import Vocabulary
from pretrax.errors import PretraxError


class StoreWriter:
    def __init__(self, folder: Path, vocabulary: Vocabulary, unknown: int | None) -> None:
        folder.mkdir()
        self.skipped: Counter[str] = Counter()
        self._folder, self._eos, self._unknown = folder, vocabulary.eos, unknown
        self._is_control = np.zeros(vocabulary.size, bool)
        self._is_control[[index for index in vocabulary.special if index != unknown]] = True
        self._dtype = "<u2" if vocabulary.size <= 2**16 else "<u4"
        self._digests = {name: hashlib.sha256() for name in ARRAYS}
        self._tokens = self._text_bytes = self._unknown_tokens = self._empty_documents = 0
        self._opening = np.zeros(0, np.int64)  # [0] while a document awaits its first token

    def add(self, block: Block) -> None:
        if len(control := block.tokens[self._is_control[block.tokens]]):
            raise PretraxError(
                f"The tokenizer turns ordinary text into its control id {control[0]}. "
                "In its tokenizer.json, unmark that token as special or rename it."
            )
        self._text_bytes += block.text_bytes
        self._unknown_tokens += int(np.count_nonzero(block.tokens == self._unknown))

        # A normalizer may leave nothing of a document, which then starts where the next one does.
        openings = np.union1d(self._opening, block.documents)
        documents = openings[openings < len(block.tokens)]
        self._opening = np.zeros(len(openings) - len(documents), np.int64)
        self._empty_documents += len(block.documents) - len(documents)

        ends = documents if self._tokens else documents[1:]
        sentences = np.union1d(block.sentences, documents)
        self._write(
            np.insert(block.tokens, ends, self._eos),
            np.insert(block.word_starts, ends, True),
            sentences + ends.searchsorted(sentences, "right"),
            documents + ends.searchsorted(documents, "right"),
        )

    def close(self) -> bool:
        """Finishes the store, and tells whether it holds any token."""
        if not self._tokens:
            return False
        end = np.ones(1, np.int64)
        self._write(np.array([self._eos], np.uint32), np.ones(1, bool), end, end)
        facts = {
            "dtype": self._dtype,
            "text_bytes": self._text_bytes,
            "unknown_tokens": self._unknown_tokens,
            "skipped": self.skipped + Counter({"empty documents": self._empty_documents}),
            "fingerprint": digest_of([digest.hexdigest() for digest in self._digests.values()]),
        }
        (self._folder / "store.json").write_text(json.dumps(facts))
        return True

    def _write(
        self,
        tokens: np.ndarray,
        word_starts: np.ndarray,
        sentences: np.ndarray,
        documents: np.ndarray,
    ) -> None:
        arrays = tokens, word_starts, self._tokens + sentences, self._tokens + documents
        for (name, dtype), array in zip(ARRAYS.items(), arrays, strict=True):
            self._digests[name].update(array.data)
            with (self._folder / f"{name}.bin").open("ab") as file:
                file.write(array.astype(dtype or self._dtype).data)
        self._tokens += len(tokens)
