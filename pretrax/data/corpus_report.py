"""The statistics of a prepared corpus, as `pretrax prepare` prints them."""

from collections.abc import Iterator, Mapping
from typing import Any

from pretrax.data.readers import REPAIRED_SURROGATES
from pretrax.data.store import TokenStore


def count_store(store: TokenStore) -> dict[str, Any]:
    document_count = len(store.documents) - 1
    token_count = len(store.tokens)
    return {
        "documents": document_count,
        "tokens": token_count,
        "text_bytes": store.text_bytes,
        "unknown_rate": store.unknown_tokens / max(1, token_count - document_count),
        "skipped": dict(store.skipped),
    }


def describe_summary(summary: Mapping[str, Mapping[str, Any]], is_parallel: bool) -> Iterator[str]:
    """Yield the lines that describe `Corpus.summary`."""
    for name, part in summary.items():
        if is_parallel:
            line = f"{name}: {_format_count(part['documents'] // 2, 'pair')}"
        else:
            line = f"{name}: {_format_count(part['documents'], 'document')}"
        line += f", {part['tokens']:,} tokens, {part['unknown_rate']:.2%} unknown"
        if part.get("weight", 1) < 1:
            line += f", {part['weight']:.1%} of rows"
        yield line + "".join(_describe_skipped(*item) for item in part["skipped"].items())

    for name, part in summary.items():
        if "duplicate_documents" in part:
            unit = "duplicate source" if is_parallel else "duplicate document"
            yield (
                f"Duplicates in {name}: {_format_count(part['duplicate_documents'], unit)}; "
                f"{part['repeated_fraction']:.2%} of the text repeats an earlier passage."
            )
        if removed_fraction := part.get("removed_fraction"):
            yield f"Removed from {name}: {removed_fraction:.2%}, which is also held-out text."
    overlaps = [
        f"{name} {part['training_overlap']:.2%}"
        for name, part in summary.items()
        if "training_overlap" in part
    ]
    yield f"Overlap with the training text: {', '.join(overlaps)}."
    if overlap := summary.get("test", {}).get("validation_overlap"):
        yield f"Overlap of test with the validation text: {overlap:.2%}."


def _describe_skipped(kind: str, count: int) -> str:
    action = "replaced" if kind == REPAIRED_SURROGATES else "skipped"
    return f"; {kind} {action}: {count:,}"


def _format_count(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"
