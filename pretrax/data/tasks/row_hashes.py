"""Hashes of task rows by content, and the exclusion of rows that a model has seen."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import UInt64

from pretrax.data.tasks.cells import normalize_label
from pretrax.data.tasks.columns import Kind
from pretrax.data.tasks.items import Item

UNKNOWN_OVERLAP = (
    "This run, or one that it started from, was fine-tuned without a record of its rows, and its "
    "task files have moved or changed. Restore them, or fine-tune again."
)
PAIR_KINDS = ("classification", "regression", "word_similarity")
HASH_DTYPE = np.dtype("<u8")
Hashes = UInt64[np.ndarray, " rows"]


def normalize_text(text: str) -> str:
    """Return `text` without differences of letter case, whitespace or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def hash_rows(items: Sequence[Item], kind: Kind) -> Hashes:
    """Return a 64-bit hash of each item's normalized texts. Runs store these: keep them stable.

    Labels are not hashed, and neither is the order of the choices.
    """
    digests = bytearray()
    for item in items:
        texts = [normalize_text(text) for text in item.texts]
        if kind == "tagging":
            texts = [" ".join(texts)]
        elif kind == "choice":
            texts[1:] = sorted(texts[1:])
        elif kind == "responses":  # The response is the text that is scored.
            texts.append(normalize_text(item.target))
        digests += _hash_texts(texts)
    return np.frombuffer(digests, HASH_DTYPE)


def _hash_unordered_pair(item: Item) -> bytes:
    """Return a hash that the reversed pair shares only if its target is equal."""
    target = normalize_text(normalize_label(str(item.target)))
    return _hash_texts([*sorted(map(normalize_text, item.texts)), f"\t{target}"])


def _hash_texts(texts: Sequence[str]) -> bytes:
    content = "\n".join(texts).encode(errors="surrogatepass")
    return hashlib.blake2b(content, digest_size=HASH_DTYPE.itemsize).digest()


def _compute_row_keys(items: Sequence[Item], kind: Kind) -> UInt64[np.ndarray, "2 rows"]:
    """Return two hashes of each item, either of which marks a repeat. Only a pair's differ."""
    keys = np.tile(hash_rows(items, kind), (2, 1))
    for index, item in enumerate(items):
        if kind in PAIR_KINDS and len(item.texts) == 2:
            keys[1, index] = int.from_bytes(_hash_unordered_pair(item), "little")
    return keys


class ScoredRows(NamedTuple):
    items: list[Item]
    split: str
    """The requested split, or "dev" or "train" if every one of `items` was seen in that role."""
    details: dict[str, Any]
    """Entries for the `details` of each score on `items`."""


def _create_empty_hashes() -> Hashes:
    return np.empty(0, HASH_DTYPE)


@dataclass(frozen=True)
class SeenRows:
    """The rows that a model was trained on, and those that selected its epoch or its settings."""

    training: Hashes = field(default_factory=_create_empty_hashes)
    dev: Hashes = field(default_factory=_create_empty_hashes)
    complete: bool = True
    """False if the model was also trained on rows whose hashes are unknown."""

    @classmethod
    def from_items(cls, kind: Kind, training: Sequence[Item], dev: Sequence[Item] = ()) -> Self:
        return cls(
            np.unique(_compute_row_keys(training, kind)), np.unique(_compute_row_keys(dev, kind))
        )

    def merge(self, other: SeenRows) -> SeenRows:
        return SeenRows(
            np.union1d(self.training, other.training),
            np.union1d(self.dev, other.dev),
            self.complete and other.complete,
        )

    def select_unseen(self, items: Sequence[Item], kind: Kind, split: str) -> ScoredRows:
        """Return `items` without the training rows and, if `split` is "test", the dev rows.

        Seen rows are kept only if no other remains. The result's split and details then say so.
        """
        keys = _compute_row_keys(items, kind)
        is_training = np.isin(keys, self.training).any(axis=0)
        is_dev = np.isin(keys, self.dev).any(axis=0) & ~is_training
        is_kept = ~is_training
        if is_training.all():
            split = "train"
            is_kept = is_training
        elif (is_training | is_dev).all():
            split = "dev"
        elif split == "test":
            is_kept &= ~is_dev

        details: dict[str, Any] = {"training_overlap": float(is_training[is_kept].mean())}
        if not self.complete and split != "train":
            details = {"training_overlap": None, "training_overlap_unknown": UNKNOWN_OVERLAP}
        optional_details = {
            "dev_overlap": float(is_dev[is_kept].mean()),
            "excluded_training_rows": int(is_training[~is_kept].sum()),
            "excluded_dev_rows": int(is_dev[~is_kept].sum()),
        }
        details |= {name: value for name, value in optional_details.items() if value}
        return ScoredRows(list(compress(items, is_kept)), split, details)
