"""What several commands print."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from pretrax.terminal import printable

stdout = Console(markup=False, highlight=False, emoji=False, width=1000)


def print_table(header: list[str], *rows: list[str]) -> None:
    table = Table(header[0], box=None, pad_edge=False)
    for title in header[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*row)
    stdout.print(table)


def print_scores(scores: Sequence[dict[str, Any]]) -> None:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:,.4f}" if abs(value) < 10 else f"{value:,.2f}"

    figures = ["value", "chance", *(["floor"] if "floor" in scores[0] else [])]
    table = Table("Task", "Split", "Metric", box=None, pad_edge=False)
    for title in ("Score", "95% interval", "Count", *map(str.title, figures[1:])):
        table.add_column(title, justify="right")
    notes = []
    for score in scores:
        task, (value, *levels) = printable(score["task"]), (figure(score[k]) for k in figures)
        interval = " to ".join(figure(score[k]) for k in ("low", "high") if score[k] is not None)
        count = f"{score['count']:,}" if value else ""
        split = score["split"]
        if overlap := score["details"].get("training_overlap"):
            split += f" ({_format_fraction(overlap)} trained on)"
        elif split != "dev" and (overlap := score["details"].get("dev_overlap")):
            split += f" ({_format_fraction(overlap)} dev)"
        table.add_row(task, split, score["metric"], value or "n/a", interval, count, *levels)
        notes += [f"{task}: {note}" for note in _notes(score["details"], score["count"])]
    stdout.print(table, *dict.fromkeys(notes), sep="\n")


def describe_overlap(details: dict[str, Any]) -> Iterator[str]:
    """Yield what a score's `details` say about text that the model had seen."""
    if overlap := details.get("training_overlap"):
        yield f"{_format_fraction(overlap)} of the scored text was trained on."
    if reason := details.get("training_overlap_unknown"):
        yield f"The overlap with training data is unknown. {printable(reason)}"
    if overlap := details.get("dev_overlap"):
        yield f"{_format_fraction(overlap)} of the scored rows were used for model selection."
    if count := details.get("excluded_training_rows"):
        yield f"{count:,} rows repeat training rows, and are not scored."
    if count := details.get("excluded_dev_rows"):
        yield f"{count:,} rows repeat dev rows, and are not scored."


def _format_fraction(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.001 else "under 0.1%"


def _notes(details: dict[str, Any], count: int) -> Iterator[str]:
    if reason := details.get("reason"):
        yield reason
    yield from describe_overlap(details)
    if unlabelled_count := details.get("unlabelled_rows"):
        yield f"{unlabelled_count:,} rows have no label, and are not scored."
    if details.get("own_head"):
        yield "The run's own head answered. --probe fits a new one."
    if cut := details.get("truncated"):
        yield f"{cut:,} rows were cut to the model's length."
    if count < details.get("of_tokens", 0):
        yield f"An even sample of the text's {details['of_tokens']:,} tokens. --tokens reads more."
    if "coverage" in details:
        yield f"The model knows every word of {details['coverage']:.1%} of the rows."
    if unknown := details.get("unknown_tokens"):
        yield f"{unknown:,} tokens are unknown, and scored as that, which flatters the model."
