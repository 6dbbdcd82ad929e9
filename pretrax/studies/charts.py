"""The report's charts, as SVG images. They hold no user's text: the page writes their legends."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from pretrax.studies.arms import Arm

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222")
GREY = "#b4b9c0"
STYLE: Any = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "pretrax",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#eceef1",
    "axes.axisbelow": True,
}


class Chart(NamedTuple):
    title: str
    image: str
    legend: dict[str, str]
    """From a name to its colour."""


def _colours(names: Sequence[str], everyone: Sequence[str]) -> dict[str, str]:
    """An arm keeps its colour across charts if there are enough. Otherwise the first get them."""
    given = dict(zip(everyone if len(everyone) <= len(COLOURS) else names, COLOURS, strict=False))
    return {name: given.get(name, GREY) for name in names}


def _axes(x: str, y: str) -> Axes:
    figure = Figure(figsize=(4.4, 3.0))
    figure.subplots_adjust(0.15, 0.16, 0.97, 0.97)
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return axes


def _finished(title: str, axes: Axes, colours: Mapping[str, str]) -> Chart:
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    legend = {name: colour for name, colour in colours.items() if colour != GREY}
    legend |= {f"{len(colours) - len(legend)} others": GREY} if len(legend) < len(colours) else {}
    return Chart(
        title, f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}", legend
    )


@matplotlib.rc_context(STYLE)
def against_flops(
    title: str, yardstick: dict[str, Any], arms: Sequence[dict[str, Any]]
) -> Chart | None:
    """None if no arm's FLOPs are known."""
    sign = -1 if yardstick["higher_is_better"] else 1
    scores = sorted(
        (s for s in yardstick["scores"] if s["first_seed"]), key=lambda s: sign * s["mean"]
    )
    if not scores:
        return None
    axes = _axes("training FLOPs", yardstick["metric"].replace("_", " "))
    colours = _colours([score["arm"] for score in scores], [arm["name"] for arm in arms])
    floors = [score["untrained"] for score in scores]
    axes.axhspan(min(floors), max(floors), facecolor="#eceef1", edgecolor="#8a9099", linestyle=":")
    for score in reversed(scores):
        colour, end = colours[score["arm"]], score["scored_flops"]
        path = ([point[key] for point in score["first_seed"]] for key in ("flops", "value"))
        axes.plot(*path, ".-", color=colour, linewidth=1, markersize=4)
        if score["low"] is not None:
            axes.vlines(end, score["low"], score["high"], color=colour, linewidth=1, alpha=0.6)
        axes.plot(end, score["mean"], "o", color=colour, markersize=5)
    spent = [point["flops"] for score in scores for point in score["first_seed"]]
    if max(spent) > 20 * min(spent):
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, 1.05 * max(spent))
    return _finished(title, axes, colours)


def loss_curves(arms: Sequence[Arm]) -> Iterator[Chart]:
    """Arms share a chart only if their losses mean the same: one objective, tokenizer and text."""
    alike: dict[str, list[Arm]] = {}
    for arm in (arm for arm in arms if any(run.curve for run in arm.runs)):
        own = sorted((k, v) for k, v in arm.settings.items() if k.startswith("objective."))
        alike.setdefault(repr((own, arm.origin)), []).append(arm)
    for together in alike.values():
        colours = _colours([arm.name for arm in together], [arm.name for arm in arms])
        with matplotlib.rc_context(STYLE):
            axes = _axes("tokens", "training loss")
            for arm in reversed(together):
                for run in (run for run in arm.runs if run.curve):
                    axes.plot(*zip(*run.curve, strict=True), color=colours[arm.name], linewidth=1)
            chart = _finished(Path(together[0].settings["objective.name"]).stem, axes, colours)
        yield chart
