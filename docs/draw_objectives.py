"""Draws what each objective sees and predicts: python docs/draw_objectives.py OUT.png"""

import sys

from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

SEEN, UNSEEN, CHANGED = "#0072b2", "#eceef1", "#d55e00"
TEXT = "the bay froze in late May"
# The inputs, with a star on those that the objective changes or adds; and what each target sees.
PANELS = {
    "clm": (
        TEXT,
        {"bay": "x.....", "froze": "xx....", "in": "xxx...", "late": "xxxx..", "May": "xxxxx."},
    ),
    "memory_lm": ("*(the) *(bay) *(froze) in late May", {"late": "xxxx..", "May": "xxxxx."}),
    "prefix_lm": (
        TEXT,
        {"in": "xxx...", "late": "xxxx..", "May": "xxxxx."},
    ),
    "plm": (
        TEXT,
        {"1. in": "xx...x", "2. froze": "xx.x.x", "3. late": "xxxx.x"},
    ),
    "mlm": ("the *[MASK] froze in *dog May", {"bay": "xxxxxx", "late": "xxxxxx"}),
    "diffusion": (
        "*[MASK] bay *[MASK] *[MASK] late *[MASK]",
        dict.fromkeys(["the", "froze", "in", "May"], "xxxxxx"),
    ),
    "rtd": (
        "the *lake froze in late May",
        dict.fromkeys(
            ["the: kept", "lake: replaced", "froze: kept", "in: kept", "late: kept", "May: kept"],
            "xxxxxx",
        ),
    ),
    "span_corruption": (
        "the *<X> in late May *<X> *bay",
        {"<X>": "xxxxx..", "bay": "xxxxxx.", "froze": "xxxxxxx"},
    ),
}


def draw(axes: Axes, title: str, inputs: str, targets: dict[str, str]) -> None:
    words = inputs.split()
    seen = [[mark == "x" for mark in marks] for marks in targets.values()]
    colours = ListedColormap([UNSEEN, SEEN])
    axes.pcolormesh(seen, cmap=colours, vmin=0, vmax=1, edgecolors="white", linewidth=2)
    axes.set(aspect="equal", xlim=(0, 7), ylim=(6, 0), frame_on=False)
    axes.set_title(title, loc="left", weight="bold", size=11, y=1.42)
    axes.xaxis.tick_top()
    labels = [word.lstrip("*") for word in words]
    axes.set_xticks([i + 0.5 for i in range(len(words))], labels, rotation=90)
    axes.set_yticks([i + 0.5 for i in range(len(targets))], list(targets))
    axes.tick_params(length=0, labelsize=9)
    for label, word in zip(axes.get_xticklabels(), words, strict=True):
        label.set_color(CHANGED if word.startswith("*") else "black")


if __name__ == "__main__":
    figure = Figure(figsize=(10.5, 4.6), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(2, 4).flat, PANELS.items(), strict=True):
        draw(axes, title, *panel)
    figure.savefig(sys.argv[1], dpi=110)
