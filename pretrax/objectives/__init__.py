"""One file an objective. What a new one needs is exported here."""

from pretrax.data.layouts import Framed, Layout, Packed, Row, Stream
from pretrax.objectives.base import Counts, Network, Objective, Outcome
from pretrax.objectives.metrics import Mean
from pretrax.objectives.targets import Targets, token_loss

__all__ = [
    "Counts",
    "Framed",
    "Layout",
    "Mean",
    "Network",
    "Objective",
    "Outcome",
    "Packed",
    "Row",
    "Stream",
    "Targets",
    "token_loss",
]
