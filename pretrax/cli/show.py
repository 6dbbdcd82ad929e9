import argparse
import json
from itertools import groupby
from typing import Any

from rich.console import Console
from rich.text import Text

from pretrax.api import checked, get_config
from pretrax.errors import PretraxError
from pretrax.terminal import printable
from pretrax.training.preview import preview

SEGMENT_STYLES = ("", "cyan", "magenta")
CAUSAL_LEGEND = "Each token is predicted from those before it, except the dim ones in (brackets)."
HIDDEN_LEGEND = "Targets are {original}, {input→original} or {place in the order:original}."


def run(args: argparse.Namespace) -> None:
    if args.rows < 1:
        raise PretraxError("--rows must be at least 1.")
    config = checked(get_config(args.config, args.overrides))
    rows = preview(config, args.rows)
    if args.json:
        print(json.dumps(rows))
        return
    output = Console(markup=False, highlight=False, emoji=False)
    for (part, causal), own in groupby(rows, key=lambda row: (row["part"], row["causal"])):
        legend = CAUSAL_LEGEND if causal else HIDDEN_LEGEND
        output.print(f"\n{printable(part)}: {legend}" if part else legend, style="italic")
        for number, row in enumerate(own, 1):
            notes = {None: "", 0: ", B follows A", 1: ", B does not follow A"}[row["label"]]
            output.print(f"\nRow {number}{notes}{', backward' * row['backward']}", style="bold")
            output.print(_causal(row["tokens"]) if causal else _hidden(row["tokens"]))


def _clean(text: str) -> str:
    return printable(text.replace("\n", "↵"))


def _causal(tokens: list[dict[str, Any]]) -> Text:
    line, predicted = Text(), False
    for token in tokens:
        text = _clean(token["text"])
        line.append(text if predicted else f"({text})", "green" if predicted else "dim")
        predicted = token["target_id"] is not None
    return line


def _hidden(tokens: list[dict[str, Any]]) -> Text:
    line = Text()
    ranks = sorted(token["rank"] for token in tokens if token["rank"] is not None)
    for token in tokens:
        text, changed = _clean(token["text"]), token["input"] is not None
        if token["target_id"] is None and not changed:
            line.append(text, SEGMENT_STYLES[token["segment"] % len(SEGMENT_STYLES)])
            continue
        line.append(" " * text.startswith(" "))
        given = _clean(token["input"]).strip() + "→" if changed else ""
        place = "" if token["rank"] is None else f"{ranks.index(token['rank']) + 1}:"
        style = "bold yellow" if changed else "bold green"
        line.append(f"{{{place}{given}{text.removeprefix(' ')}}}", style)
    return line
