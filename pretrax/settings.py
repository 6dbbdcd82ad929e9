"""The base of every group of settings.

A setting is declared once, as a typed attribute with a default and a docstring. The ConfigDict,
the validation and docs/settings.md all come from that declaration.
"""

import contextlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic

from pretrax.errors import PretraxError, suggest

Share = Annotated[float, pydantic.Field(ge=0, le=1)]
PositiveShare = Annotated[float, pydantic.Field(gt=0, le=1)]
BelowOne = Annotated[float, pydantic.Field(ge=0, lt=1)]
# Lets a setting that holds several values be given just one.
OneOrMore = pydantic.BeforeValidator(lambda v: v if isinstance(v, list | tuple) else (v,))


class Settings(pydantic.BaseModel):
    """Immutable and checked. A validator refuses a combination by raising PretraxError."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
    )

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _read_typed_text(cls, value: Any, check: pydantic.ValidatorFunctionWrapHandler) -> Any:
        """Reads what people type for a number or for None, where the text itself will not do."""
        try:
            return check(value)
        except pydantic.ValidationError as error:
            if not isinstance(value, str):
                raise
            if value.lower() in ("none", "null"):
                with contextlib.suppress(pydantic.ValidationError):
                    return check(None)
            try:
                number = float(value)
            except ValueError:
                raise error from None
            return check(number)

    @classmethod
    def parse(cls, group: str, values: Mapping[str, Any], owner: str = "") -> Self:
        """Checks `values`, and words the first fault in terms of what the user typed."""
        for key in values:
            if key not in cls.model_fields:
                of_owner = f" of {owner}" if owner else ""
                remedy = suggest(key, cls.model_fields) if cls.model_fields else "It has none."
                raise PretraxError(f"{group}.{key} is not a setting{of_owner}. {remedy}")
        try:
            return cls(**values)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])
            reason = fault["msg"].replace("Input", "it").removeprefix("Value error, ")
            raise PretraxError(f"{group}.{key} cannot be {values[key]!r}: {reason}.") from None

    def replace(self, **changes: Any) -> Self:
        return type(self)(**dict(self) | changes)
