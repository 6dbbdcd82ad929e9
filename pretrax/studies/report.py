"""The HTML report: one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from pretrax.studies import charts, tables
from pretrax.studies.arms import Arm

MOST_PAIRS = 28
"""Of a yardstick with more, only those of each group's leader are listed."""


class _KeysFirst(jinja2.Environment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Or `pair.clear` would be the method of dicts, which is always true."""
        return self.getitem(obj, attribute)


def as_html(comparison: dict[str, Any], arms: Sequence[Arm]) -> str:
    environment = _KeysFirst(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["amount"] = tables.amount
    page = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    described = comparison["arms"]
    return page.render(
        comparison | {"yardsticks": [_laid_out(y, described) for y in comparison["yardsticks"]]},
        overview=tables.overview(comparison),
        losses=list(charts.loss_curves(arms)),
        differing=list(dict.fromkeys(key for arm in described for key in arm["settings"])),
        run_count=sum(len(arm.runs) for arm in arms),
    )


def _laid_out(yardstick: dict[str, Any], arms: Sequence[dict[str, Any]]) -> dict[str, Any]:
    scores, title = yardstick["scores"], tables.title_of(yardstick)
    ends = [s[key] for s in scores for key in ("low", "mean", "high") if s[key] is not None]
    # An untrained model's likelihood would squeeze all the others into a point.
    floors = [score["untrained"] for score in scores] * yardstick["higher_is_better"]
    least, most = min(ends + floors), max(ends + floors)
    leaders = {score["group"]: score["arm"] for score in reversed(scores)}.values()
    pairs = yardstick["differences"]
    return yardstick | {
        "title": title,
        "percent": lambda value: f"{100 * (value - least) / (most - least or 1):.1f}%",
        "pairs": [pair for pair in pairs if len(pairs) <= MOST_PAIRS or pair["ahead"] in leaders],
        "chart": charts.against_flops(title, yardstick, arms),
    }
