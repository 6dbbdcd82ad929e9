"""A comparison as a table, in text formats. In each, a name stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from pretrax.studies.verdicts import is_trained_on
from pretrax.terminal import printable

Entry = dict[str, Any]
COSTS = {
    "flops": "FLOPs",
    "optimizer_flops": "Optimizer FLOPs",
    "epochs": "Epochs",
    "tokens": "Tokens",
    "predicted": "Predicted",
    "seconds": "Seconds",
}
LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # After the \\ that ends a row, these would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
    **{special: f"\\{special}" for special in "&%$#_{}"},
}


def title_of(yardstick: Entry) -> str:
    return yardstick["metric" if yardstick["name"] == "likelihood" else "name"]


def amount(value: float | None) -> str:
    if value is None:
        return ""
    if value >= 1e12:
        return f"{value:.2e}".replace("e+", "e")
    size, suffix = next(
        (s, x) for s, x in ((1e9, "B"), (1e6, "M"), (1, "")) if s == 1 or value >= s
    )
    return f"{value / size:.3g}{suffix}" if suffix or value < 100 else f"{value:,.0f}"


def _is_symmetric(score: Entry) -> bool:
    """Return whether the mean is the middle of the interval, to the digits that are shown."""
    return score["low"] is None or abs((score["low"] + score["high"]) / 2 - score["mean"]) < 5e-4


def _cell(score: Entry | None, as_margin: bool) -> str:
    if score is None:
        return "n/a"
    cell = f"{score['mean']:.3f}"
    if score["low"] is not None and as_margin:
        cell += f" ±{(score['high'] - score['low']) / 2:.3f}"
    elif score["low"] is not None:
        cell += f" ({score['low']:.3f} to {score['high']:.3f})"
    if is_trained_on(score):
        cell += f", {score['training_overlap']:.0%} trained on"
    return cell


def _span(scores: Sequence[Entry], key: str) -> str:
    if not (values := [score[key] for score in scores if score[key] is not None]):
        return "n/a"
    return " to ".join(dict.fromkeys(f"{value:.3f}" for value in (min(values), max(values))))


def _format_scored_steps(arm: Entry) -> str:
    runs = [run for run in arm["runs"] if run["status"] == "finished"]
    if runs and all(run["scored_step"] == run["steps"] for run in runs):
        return "last"
    return " ".join(dict.fromkeys(str(run["scored_step"]) for run in runs))


def overview(comparison: Entry) -> list[list[str]]:
    """A header, a row for each arm, TF-IDF and the floor. Columns that say nothing are left out."""
    yardsticks = comparison["yardsticks"]
    arms = sorted(comparison["arms"], key=lambda arm: arm["group"] or float("inf"))
    columns = {"Arm": [arm["name"] for arm in arms]}
    if len(comparison["groups"]) > 1:
        columns["Group"] = [str(arm["group"] or "") for arm in arms]
    if any(arm["status"] != "finished" for arm in arms):
        columns["Status"] = [arm["status"] for arm in arms]
    columns["Seeds"] = [str(arm["seeds"]) for arm in arms]
    columns["Rate"] = [
        f"{a['rate']:g}" + " (edge)" * a["rate_at_edge"] if a["rate"] else "" for a in arms
    ]
    scored_steps = [_format_scored_steps(arm) for arm in arms]
    if any(step != "last" for step in filter(None, scored_steps)):
        columns["Scored step"] = scored_steps
    counted = any(score["tfidf"] is not None for y in yardsticks for score in y["scores"])
    below = {"tfidf": "TF-IDF"} if counted else {}
    below |= {"untrained": "untrained"} if yardsticks else {}
    table = [
        [t, *cells, *(name * (t == "Arm") for name in below.values())]
        for t, cells in columns.items()
    ]
    for yardstick in yardsticks:
        scores = {score["arm"]: score for score in yardstick["scores"]}
        as_margin = all(map(_is_symmetric, scores.values()))
        cells = [_cell(scores.get(arm["name"]), as_margin) if arm["seeds"] else "" for arm in arms]
        table.append([title_of(yardstick), *cells, *(_span(yardstick["scores"], k) for k in below)])
    table += [
        [title, *(amount(arm[key]) for arm in arms), *[""] * len(below)]
        for key, title in COSTS.items()
    ]
    return [[_one_line(cell) for cell in row] for row in zip(*table, strict=True)]


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def sentences(comparison: Entry) -> list[str]:
    answers = [f"{title_of(y)}: {line}" for y in comparison["yardsticks"] for line in y["answer"]]
    return list(map(_one_line, answers + comparison["notes"]))


def as_markdown(comparison: Entry) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$#@]|(?<!\w)_|_(?!\w)|^[-+]|:(?=//)", r"\\\g<0>", text)

    header, *rows = ([escaped(cell) for cell in row] for row in overview(comparison))
    rule = ["---", *["--:"] * (len(header) - 1)]
    table = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join([*table, "", *(f"- {escaped(line)}" for line in sentences(comparison))]) + "\n"


def as_latex(comparison: Entry) -> str:
    def line(row: Sequence[str]) -> str:
        return " & ".join(cell.translate(str.maketrans(LATEX)) for cell in row) + r" \\"

    header, *rows = overview(comparison)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% {sentence}" for sentence in sentences(comparison)),
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        *(r"\toprule", line(header), r"\midrule", *map(line, rows), r"\bottomrule"),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def as_csv(comparison: Entry) -> str:
    """A row for each arm and yardstick, with numbers in full."""

    def inert(value: Any) -> Any:  # a spreadsheet runs text that looks like a formula
        text = _one_line(value) if isinstance(value, str) else None
        return value if text is None else "'" * text.startswith(tuple("=+-@")) + text

    of_arm = ("group", "status", "seeds", "rate", "rate_at_edge", "steps", *COSTS)
    of_score = (
        "mean",
        "low",
        "high",
        "untrained",
        "chance",
        "count",
        "split",
        "tfidf",
        "coverage",
        "training_overlap",
    )
    rows: list[list[Any]] = [["arm", *of_arm, "yardstick", "metric", *of_score, "scored_steps"]]
    for arm in comparison["arms"]:
        scores = [
            [yardstick["name"], yardstick["metric"], *(score[key] for key in of_score)]
            for yardstick in comparison["yardsticks"]
            for score in yardstick["scores"]
            if score["arm"] == arm["name"]
        ]
        steps = _format_scored_steps(arm)
        for cells in scores or [[None] * (2 + len(of_score))]:
            rows.append([arm["name"], *(arm[key] for key in of_arm), *cells, steps])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(inert, row) for row in rows
    )
    return text.getvalue()
