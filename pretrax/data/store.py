"""The token store: tokenized text with its document, sentence and word boundaries."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Bool, Int, UInt

ARRAYS = {"tokens": None, "word_starts": "?", "sentences": "<i8", "documents": "<i8"}
"""The type of each NAME.bin in a store's folder. That of the tokens is in store.json."""


@dataclass(frozen=True, eq=False)
class TokenStore:
    """Documents end to end, each closed by one EOS. On disk, the arrays are memory-mapped."""

    tokens: UInt[np.ndarray, " tokens"]
    word_starts: Bool[np.ndarray, " tokens"]
    sentences: Int[np.ndarray, " sentences+1"]
    """Where each sentence starts, then the token count. EOS ends a document's last sentence."""
    documents: Int[np.ndarray, " documents+1"]
    """Where each document starts, then the token count. Each of these is in `sentences` too."""
    text_bytes: int = 0
    """The length of the raw text in UTF-8."""
    unknown_tokens: int = 0
    fingerprint: str = ""
    """Changes when the arrays do, and not when the source files only move."""
    folder: Path | None = None
    skipped: Mapping[str, int] = field(default_factory=dict)
    """What the sources held that is not here, counted by kind."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        facts = json.loads((folder / "store.json").read_bytes())
        token_dtype = facts.pop("dtype")
        # A plain view: slicing the np.memmap subclass is several times slower.
        arrays = {
            name: np.asarray(np.memmap(folder / f"{name}.bin", dtype or token_dtype, "r"))
            for name, dtype in ARRAYS.items()
        }
        return cls(**arrays | facts, folder=folder)

    def counts(self, size: int) -> Int[np.ndarray, " size"]:
        """Of each id."""
        parts = np.array_split(self.tokens, 1 + len(self.tokens) // 2**22)
        return sum((np.bincount(part, minlength=size) for part in parts), np.zeros(size, int))

    def table(self, name: str, build: Callable[[], np.ndarray]) -> np.ndarray:
        """It is kept beside the store and memory-mapped: it is built once and costs no memory."""
        if self.folder is None:
            return build()
        if not (path := self.folder / f"{name}.npy").exists():
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as draft:
                np.save(draft, build())
            Path(draft.name).chmod(self.folder.stat().st_mode & 0o666)
            Path(draft.name).replace(path)
        return np.asarray(np.load(path, mmap_mode="r"))

    def half(self, second: bool, decode: Callable[[list[int]], str]) -> Self:
        """Cut between the documents nearest to the middle or, failing that, between sentences."""
        total = len(self.tokens)
        for edges in (self.documents, self.sentences, np.array([total // 2])):
            if abs((cut := edges[abs(edges - total / 2).argmin()]) - total / 2) <= total / 4:
                break
        start, stop = (cut, total) if second else (0, cut)
        sentences, documents = (
            np.unique(edges.clip(start, stop)) - start for edges in (self.sentences, self.documents)
        )
        sizes = [len(decode(ids.tolist()).encode()) for ids in np.split(self.tokens, [cut])]
        share = sizes[second] / max(1, sum(sizes))
        return replace(
            self,
            tokens=self.tokens[start:stop],
            word_starts=self.word_starts[start:stop],
            sentences=sentences,
            documents=documents,
            text_bytes=round(self.text_bytes * share),
            unknown_tokens=round(self.unknown_tokens * share),
            fingerprint=f"{self.fingerprint}[{start}:{stop}]",
            folder=None,
        )

    @classmethod
    def from_ids(cls, documents: Sequence[Sequence[Sequence[int]]], eos: int) -> Self:
        """A store in memory, from documents of sentences of ids. Every token is a word."""
        closed = [[*document[:-1], [*document[-1], eos]] for document in documents]
        sentences = [sentence for document in closed for sentence in document]
        tokens = np.concatenate(sentences).astype(np.uint32)
        return cls(
            tokens,
            np.ones(len(tokens), bool),
            np.cumsum([0, *map(len, sentences)]),
            np.cumsum([0, *(sum(map(len, document)) for document in closed)]),
            fingerprint=hashlib.sha256(tokens.data).hexdigest(),
        )
