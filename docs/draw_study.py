"""Draws a comparison's scores: python docs/draw_study.py COMPARISON.json OUT.png"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

TRAINED, FLOOR, TFIDF = "#0072b2", "#8a9099", "#d55e00"
COLUMNS = 4


def draw(axes: Axes, yardstick: dict[str, Any], arms: list[str]) -> None:
    for score in yardstick["scores"]:
        row = arms.index(score["arm"])
        axes.plot(score["untrained"], row, "|", color=FLOOR, markersize=9, label="untrained")
        axes.hlines(row, score["low"], score["high"], color=TRAINED)
        axes.plot(score["mean"], row, "o", color=TRAINED, markersize=4, label="trained, 95%")
    if (tfidf := yardstick["scores"][0]["tfidf"]) is not None:
        axes.axvline(tfidf, color=TFIDF, linestyle="--", linewidth=1, label="TF-IDF")
    axes.set_title(f"{yardstick['name']}, {yardstick['metric']}", loc="left", size=10)
    axes.set_yticks(range(len(arms)), arms)
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    comparison = json.loads(Path(sys.argv[1]).read_bytes())
    shown = [each for each in comparison["yardsticks"] if each["higher_is_better"]]
    rows = -(-len(shown) // COLUMNS)
    figure = Figure(figsize=(10.5, 0.4 + 2.5 * rows), layout="constrained")
    panels = list(figure.subplots(rows, COLUMNS, sharey=True).flat)
    legend = {}
    for axes, yardstick in zip(panels, shown, strict=False):
        draw(axes, yardstick, [arm["name"] for arm in comparison["arms"]])
        legend |= {line.get_label(): line for line in axes.lines}
    for axes in panels[len(shown) :]:
        axes.set_axis_off()
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(sys.argv[2], dpi=110)
