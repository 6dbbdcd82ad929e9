"""From data settings to a tokenizer and token stores, built once and then read from the cache."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from pretrax.data.corpus_report import count_store, describe_summary
from pretrax.data.decontamination import Statistics, decontaminate
from pretrax.data.entries import cache_entry
from pretrax.data.holdout import Split
from pretrax.data.parallel import Pair
from pretrax.data.partition import Partition
from pretrax.data.settings import TRAINED_KINDS, DataSettings
from pretrax.data.store import TokenStore
from pretrax.data.tokenizer import (
    add_special_tokens,
    for_corpus,
    load_tokenizer,
    tokenizer_digest,
    unknown_id,
    vocabulary_of,
)
from pretrax.data.tokenizer_training import trained_tokenizer
from pretrax.data.workers import encode
from pretrax.data.writer import StoreWriter
from pretrax.errors import PretraxError

COPIES_REMOVED = "copies_removed"
"""The key of `Corpus.get_fingerprints` that is present if copies of held-out text were removed."""


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: tuple[tuple[TokenStore, float], ...]
    """Stores with their shares of the rows, which sum to 1."""
    valid: TokenStore
    test: TokenStore | None
    partition: Partition
    statistics: Statistics
    parallel: bool = False
    """If so, a store's documents are a source, its target, the next source, and so on."""
    columns: Pair | None = None

    def summary(self) -> dict[str, dict[str, Any]]:
        """Counts for "train" (in a mixture "train 1", "train 2", ...), "valid" and "test"."""
        parts = {}
        for index, (store, weight) in enumerate(self.train):
            name = "train" if len(self.train) == 1 else f"train {index + 1}"
            parts[name] = count_store(store) | {"weight": weight} | self.statistics["train"][index]
        for name, held_out in {"valid": self.valid, "test": self.test}.items():
            if held_out:
                parts[name] = count_store(held_out) | self.statistics[name][0]
        return parts

    def describe(self) -> str:
        lines = (
            [f"Pairs go from {self.columns[0]!r} to {self.columns[1]!r}."] if self.columns else []
        )
        return "\n".join([*lines, *describe_summary(self.summary(), self.parallel)])

    def get_fingerprints(self) -> dict[str, Any]:
        """Return what a run stores to recognize this text, by the setting that names its source."""
        fingerprints: dict[str, Any] = {
            "data.train": [[store.fingerprint, weight] for store, weight in self.train],
            "data.valid": self.valid.fingerprint,
        }
        if self.test:
            fingerprints["data.test"] = self.test.fingerprint
        if self.partition.has_removals:
            fingerprints[COPIES_REMOVED] = True
        return fingerprints


def prepare(
    settings: DataSettings, tokenizer: Tokenizer | None = None, remove_copies: bool = True
) -> Corpus:
    """Tokenizes whatever is not cached yet. A `tokenizer` overrides `settings.tokenizer`.

    For an existing run, `remove_copies` is whether its fingerprints have `COPIES_REMOVED`.
    """
    partition = Partition.find(settings)
    partition.refuse_shared_files()
    if tokenizer is not None:
        tokenizer = for_corpus(tokenizer)
    elif settings.tokenizer not in TRAINED_KINDS:
        tokenizer = load_tokenizer(settings.tokenizer)

    partition, statistics = decontaminate(partition, remove_copies)
    weights = [weight for _, weight in settings.mixture()]
    if tokenizer is None:
        tokenizer = trained_tokenizer(settings, list(zip(partition.mixture, weights, strict=True)))
    tokenizer = add_special_tokens(tokenizer, settings.special_tokens)

    digest = tokenizer_digest(tokenizer)
    stores = {
        part: _stores([split], tokenizer, digest)["train-0"]
        for part, split in partition.given.items()
    }
    stores |= _stores(partition.mixture, tokenizer, digest)
    train = tuple((stores[f"train-{index}"], weight) for index, weight in enumerate(weights))
    if settings.parallel and any("empty documents" in store.skipped for store in stores.values()):
        raise PretraxError(
            "The tokenizer makes no token of one side of a pair, which holds only characters that "
            "it drops. Remove that pair, or use data.tokenizer=bpe."
        )
    return Corpus(
        tokenizer,
        train,
        stores["valid"],
        stores.get("test"),
        partition,
        statistics,
        bool(settings.parallel),
        partition.mixture[0].source.columns,
    )


def tokenize_split(split: Split, tokenizer: Tokenizer) -> TokenStore:
    """Return the store of a `split` that holds nothing out."""
    tokenizer = for_corpus(tokenizer)
    return _stores([split], tokenizer, tokenizer_digest(tokenizer))["train-0"]


def _stores(splits: Sequence[Split], tokenizer: Tokenizer, digest: str) -> dict[str, TokenStore]:
    """A store "train-N" for each split, and one for each part that they hold out."""

    def build(folder: Path) -> None:
        _tokenize(splits, tokenizer, folder)
        for split in splits:
            split.survey.check_unchanged()

    entry = cache_entry("stores", [digest, [split.key() for split in splits]], build)
    return {path.parent.name: TokenStore.open(path.parent) for path in entry.glob("*/store.json")}


def _tokenize(splits: Sequence[Split], tokenizer: Tokenizer, folder: Path) -> None:
    vocabulary, unknown = vocabulary_of(tokenizer), unknown_id(tokenizer)
    held = {part: StoreWriter(folder / part, vocabulary, unknown) for part in splits[0].held}
    for index, split in enumerate(splits):
        train = StoreWriter(folder / f"train-{index}", vocabulary, unknown)
        train.skipped += split.survey.skipped
        # Closed at once on an error, so that no progress bar outlives it.
        with closing(split.pieces("Tokenizing")) as pieces:
            for blocks in encode(pieces, split.survey.characters, tokenizer):
                for part, block in blocks.items():
                    held.get(part, train).add(block)
        if not train.close():
            raise PretraxError(f"The tokenizer makes no token of {split.source.label}.")
    for part, writer in held.items():
        if not writer.close() and part == "valid":
            raise PretraxError(
                "The tokenizer makes no token of the held-out text. Give data.valid."
            )
