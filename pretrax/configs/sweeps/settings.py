"""The settings of a sweep."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from pretrax.settings import Settings


def _listed(value: Any) -> list[Any]:
    """One value, several, or text with commas between them."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    values = value if isinstance(value, list | tuple) else [value]
    return [each if isinstance(each, int | float) else str(each) for each in values]


Listed = BeforeValidator(_listed)


class SweepSettings(Settings):
    seeds: Annotated[int, Field(ge=1, le=1000)] = 3
    """Runs of each arm at its chosen rate, from `train.seed` up."""
    rates: Annotated[tuple[PositiveFloat, ...], Listed, Field(min_length=1)] = (0.3, 1.0, 3.0)
    """The multiples of each arm's `optimizer.lr` that the search tries. With one, none runs."""
    choose_by: Annotated[tuple[str, ...], Listed, Field(min_length=1)] = ("word_order", "retrieval")
    """The yardsticks or tasks whose mean score on development data chooses the rate.
    Those that do not apply are left out. If all arms translate, the default is `translation`."""
    tasks: Annotated[tuple[str, ...], Listed] = ()
    """Task files or folders to report, besides the three standard yardsticks."""
    tokens: PositiveInt = 100_000
    """The most tokens to read for a likelihood."""
    points: Annotated[int, Field(ge=1, le=100)] = 3
    """How often each arm's first seed is scored, at equal shares of its budget."""
